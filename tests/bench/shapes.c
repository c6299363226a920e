#include "tests/bench/shapes.h"

#include "tests/support/trial.h"

/* Those of ResNet-50. */
static const struct {
    int channels, side;
} shapes[] = {{64, 112}, {64, 56},  {256, 56},  {128, 56}, {128, 28}, {512, 28},
              {256, 28}, {256, 14}, {1024, 14}, {512, 14}, {512, 7},  {SHAPE_MOST_CHANNELS, 7}};

size_t batch_bytes(const syncbn_batch *batch)
{
    return batch->sizes[0] * batch->sizes[1] * batch->sizes[2] * batch->sizes[3] *
           sbn_dtype_size((enum sbn_dtype)batch->dtype);
}

bool bench_batch(int index, size_t bytes, syncbn_batch *batch)
{
    int shape = index % COUNT_OF(shapes), kind = index / COUNT_OF(shapes);
    *batch =
        (syncbn_batch){.dtype = kind < 2 ? SYNCBN_FLOAT32 : SYNCBN_BFLOAT16,
                       .dims = 4,
                       .sizes = {1, shapes[shape].channels, shapes[shape].side, shapes[shape].side},
                       .layout = kind % 2};
    size_t images = bytes / batch_bytes(batch);
    batch->sizes[0] = images ? (int64_t)images : 1;
    return kind < 4;
}

const char *batch_name(const syncbn_batch *batch, char out[64])
{
    static const char *const dtypes[] = {"", "fp32", "fp64", "fp16", "bf16"};
    return format_text(
        out, 64, "%s, channels %s, %s", dtypes[batch->dtype], batch->layout ? "last" : "first",
        TEXT("%ldx%ldx%ld", (long)batch->sizes[1], (long)batch->sizes[2], (long)batch->sizes[3]));
}

void fill_with_noise(void *memory, size_t bytes, syncbn_dtype dtype)
{
    struct random random = random_from(1);
    size_t size = sbn_dtype_size((enum sbn_dtype)dtype), period = 10007;
    for (size_t i = 0; i < period && i < bytes / size; i++)
        sbn_set((enum sbn_dtype)dtype, memory, (int64_t)i, random_normal(&random));
    for (size_t done = period * size; done < bytes; done *= 2)
        memcpy((char *)memory + done, memory, done < bytes - done ? done : bytes - done);
}

void check_small_version(syncbn_group *group, const struct device *device,
                         const syncbn_batch *batch)
{
    struct trial trial = {.dtype = batch->dtype,
                          .channels = (int)batch->sizes[1],
                          .dims = 4,
                          .images = {16},
                          .spatial = {1, batch->sizes[3]},
                          .layout = batch->layout};
    trial_check(group, device, &trial);
}
