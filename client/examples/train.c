/* Trains a 784-64-10 network with batch norm on Fashion-MNIST, where rank r takes r + 2 images a
 * step. It trains three times from the same seed: with synchronized statistics, with each rank's
 * own, and in one process with the whole batch.
 *
 *     syncbnctl run -n 4 -- fashion-mnist DIRECTORY [STEPS]
 */
#include "dataset.h"
#include "device.h"

#include <err.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <syncbn/syncbn.h>
#include <time.h>

enum { HIDDEN = 64, MOST_RANKS = 16, MOST_IMAGES = 160 };
static const float learning_rate = 0.05F;

struct parameters {
    float first[PIXELS][HIDDEN];
    float weight[HIDDEN], bias[HIDDEN];
    float last[CLASSES][HIDDEN], last_bias[CLASSES];
};
enum { PARAMETERS = sizeof(struct parameters) / sizeof(float) };

union parameter_vector {
    struct parameters named;
    float flat[PARAMETERS];
};

struct model {
    syncbn_device device;
    union parameter_vector values, gradients;
    float running_mean[HIDDEN], running_var[HIDDEN];
    double saved[2 * HIDDEN];
    float x[MOST_IMAGES][HIDDEN], y[MOST_IMAGES][HIDDEN];
    float grad_x[MOST_IMAGES][HIDDEN], grad_y[MOST_IMAGES][HIDDEN];
    float scores[MOST_IMAGES][CLASSES];
};

/* How one of the three runs is spread over processes. */
struct run {
    const char *title;
    syncbn_group *statistics, *gradients;
    int first, images, whole_batch; /* this rank's part of each step's batch */
};

static void check(syncbn_status status)
{
    if (status != SYNCBN_OK)
        errx(EXIT_FAILURE, "%s", syncbn_last_error());
}

static syncbn_layer layer_of(struct model *model, bool training)
{
    syncbn_layer layer = syncbn_layer_init("hidden", HIDDEN);
    layer.training = training;
    layer.relu = true;
    layer.weight = model->values.named.weight;
    layer.bias = model->values.named.bias;
    layer.running_mean = model->running_mean;
    layer.running_var = model->running_var;
    return layer;
}

static syncbn_batch batch_of(const struct model *model, int images)
{
    return (syncbn_batch){
        .dtype = SYNCBN_FLOAT32, .dims = 2, .sizes = {images, HIDDEN}, .device = model->device};
}

static void add_scaled(float *restrict to, const float *restrict from, float scale)
{
    for (int h = 0; h < HIDDEN; h++)
        to[h] += scale * from[h];
}

/* With no group, this is eval. */
static void forward(struct model *model, syncbn_group *group, const struct dataset *data,
                    const int *picks, int images)
{
    const struct parameters *values = &model->values.named;
    memset(model->x, 0, images * sizeof *model->x);
    for (int i = 0; i < images; i++)
        for (int p = 0; p < PIXELS; p++)
            add_scaled(model->x[i], values->first[p], (float)data->images[picks[i]][p] / 255);

    syncbn_layer layer = layer_of(model, group != NULL);
    syncbn_batch batch = batch_of(model, images);
    syncbn_forward_args args = {
        .x = {.data = model->x}, .y = {.data = model->y}, .saved = model->saved};
    check(syncbn_forward(group, &layer, &batch, &args));
    wait_for(model->device);

    for (int i = 0; i < images; i++) {
        for (int k = 0; k < CLASSES; k++) {
            model->scores[i][k] = values->last_bias[k];
            for (int h = 0; h < HIDDEN; h++)
                model->scores[i][k] += values->last[k][h] * model->y[i][h];
        }
    }
}

static int best_class(const float *scores)
{
    int best = 0;
    for (int k = 1; k < CLASSES; k++)
        best = scores[k] > scores[best] ? k : best;
    return best;
}

/* Returns this rank's part of the batch's mean cross-entropy. */
static double backward(struct model *model, const struct run *run, const struct dataset *data,
                       const int *picks)
{
    struct parameters *gradients = &model->gradients.named;
    memset(gradients, 0, sizeof *gradients);
    memset(model->grad_y, 0, run->images * sizeof *model->grad_y);
    double loss = 0;
    for (int i = 0; i < run->images; i++) {
        const float *scores = model->scores[i];
        float top = scores[best_class(scores)], total = 0;
        for (int k = 0; k < CLASSES; k++)
            total += expf(scores[k] - top);
        for (int k = 0; k < CLASSES; k++) {
            float log_chance = scores[k] - top - logf(total);
            float truth = k == data->labels[picks[i]] ? 1 : 0;
            float slope = (expf(log_chance) - truth) / (float)run->whole_batch;
            loss -= truth * log_chance;
            gradients->last_bias[k] += slope;
            add_scaled(gradients->last[k], model->y[i], slope);
            add_scaled(model->grad_y[i], model->values.named.last[k], slope);
        }
    }

    syncbn_layer layer = layer_of(model, true);
    syncbn_batch batch = batch_of(model, run->images);
    syncbn_backward_args args = {.x = {.data = model->x},
                                 .y = {.data = model->y},
                                 .grad_y = {.data = model->grad_y},
                                 .saved = model->saved,
                                 .grad_x = {.data = model->grad_x},
                                 .grad_weight = gradients->weight,
                                 .grad_bias = gradients->bias};
    check(syncbn_backward(run->statistics, &layer, &batch, &args));
    check(syncbn_check(run->statistics));

    for (int p = 0; p < PIXELS; p++)
        for (int i = 0; i < run->images; i++)
            add_scaled(gradients->first[p], model->grad_x[i],
                       (float)data->images[picks[i]][p] / 255);
    return loss / run->whole_batch;
}

/* Adds up the ranks' gradients, as a data-parallel framework would. Returns the batch's loss. */
static double descend(struct model *model, syncbn_group *group, double loss)
{
    static double sums[PARAMETERS + 1];
    for (int i = 0; i < PARAMETERS; i++)
        sums[i] = model->gradients.flat[i];
    sums[PARAMETERS] = loss;
    check(syncbn_sum(group, "gradients", &(syncbn_sums){.channels = PARAMETERS + 1, .sum = sums},
                     &(syncbn_totals){.sum = sums}));
    for (int i = 0; i < PARAMETERS; i++)
        model->values.flat[i] -= learning_rate * (float)sums[i];
    return sums[PARAMETERS];
}

static void initialize(struct model *model, unsigned short seed[3])
{
    struct parameters *values = &model->values.named;
    memset(values, 0, sizeof *values);
    for (int h = 0; h < HIDDEN; h++) {
        for (int p = 0; p < PIXELS; p++)
            values->first[p][h] = (float)((2 * erand48(seed) - 1) / sqrt(PIXELS));
        for (int k = 0; k < CLASSES; k++)
            values->last[k][h] = (float)((2 * erand48(seed) - 1) / sqrt(HIDDEN));
        values->weight[h] = model->running_var[h] = 1;
        model->running_mean[h] = 0;
    }
}

static void train(struct model *model, const struct run *run, const struct dataset *data, int steps)
{
    enum { REPORT_EVERY = 1000 };
    unsigned short seed[3] = {1, 2, 3};
    initialize(model, seed);
    double losses = 0;
    for (int step = 1; step <= steps; step++) {
        int picks[MOST_IMAGES] = {0};
        for (int i = 0; i < run->whole_batch; i++)
            picks[i] = (int)(nrand48(seed) % data->count);
        forward(model, run->statistics, data, picks + run->first, run->images);
        losses += descend(model, run->gradients, backward(model, run, data, picks + run->first));
        if (run->first == 0 && (step % REPORT_EVERY == 0 || step == steps)) {
            printf("%-26s step %5d  loss %.4f\n", run->title, step,
                   losses / ((step - 1) % REPORT_EVERY + 1));
            losses = 0;
        }
    }
}

static double accuracy(struct model *model, const struct dataset *data)
{
    int right = 0;
    for (int first = 0; first < data->count; first += MOST_IMAGES) {
        int picks[MOST_IMAGES], images = 0;
        for (; images < MOST_IMAGES && first + images < data->count; images++)
            picks[images] = first + images;
        forward(model, NULL, data, picks, images);
        for (int i = 0; i < images; i++)
            right += best_class(model->scores[i]) == data->labels[picks[i]];
    }
    return 100.0 * right / data->count;
}

/* Back to back, since within a step most of the wait is for the slowest rank's arithmetic. */
static double microseconds_per_exchange(syncbn_group *group)
{
    enum { WARM_UP = 100, TIMED = 10000 };
    double zeros[HIDDEN] = {0}, mean[HIDDEN], invstd[HIDDEN];
    syncbn_moments local = {.channels = HIDDEN, .count = 2, .sum = zeros, .sumsq = zeros};
    syncbn_stats global = {.mean = mean, .invstd = invstd};
    struct timespec start = {0}, end;
    for (int i = -WARM_UP; i < TIMED; i++) {
        if (i == 0)
            clock_gettime(CLOCK_MONOTONIC, &start);
        check(syncbn_reduce(group, "timing", &local, 1e-5, &global));
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((double)(end.tv_sec - start.tv_sec) * 1e6 +
            (double)(end.tv_nsec - start.tv_nsec) / 1e3) /
           TIMED;
}

static int images_before(int rank)
{
    return rank * (rank + 3) / 2;
}

int main(int argc, char **argv)
{
    char *rest = "";
    long steps = argc == 3 ? strtol(argv[2], &rest, 10) : 6000;
    if (argc < 2 || argc > 3 || *rest || steps < 1 || steps > INT32_MAX - 1)
        errx(EXIT_FAILURE, "usage: syncbnctl run -n 4 -- %s DIRECTORY [STEPS]", argv[0]);
    setvbuf(stdout, NULL, _IOLBF, 0);

    syncbn_group *everyone, *alone;
    char id[SYNCBN_ID_MAX];
    check(syncbn_join_env(&everyone));
    check(syncbn_new_id(id));
    check(syncbn_join(&alone, id, 0, 1, NULL));
    int rank = syncbn_rank(everyone), size = syncbn_size(everyone);
    if (size > MOST_RANKS)
        errx(EXIT_FAILURE, "this example takes at most %d ranks", MOST_RANKS);

    syncbn_device device = choose_device(rank);
    struct model *model = allocate_on(device, sizeof *model);
    if (!model)
        errx(EXIT_FAILURE, "out of memory");
    model->device = device;
    struct dataset training = dataset_load(argv[1], "train"), test = dataset_load(argv[1], "t10k");
    double exchange = microseconds_per_exchange(everyone);

    int whole = images_before(size);
    const struct run runs[] = {
        {"synchronized statistics", everyone, everyone, images_before(rank), rank + 2, whole},
        {"local statistics", alone, everyone, images_before(rank), rank + 2, whole},
        {"one process, whole batch", alone, alone, 0, whole, whole},
    };
    if (rank == 0) {
        double results[3];
        printf("%d processes with 2 to %d images each; batch norm runs on the %s\n", size, size + 1,
               device == SYNCBN_CUDA ? "GPU" : "CPU");
        for (int i = 0; i < 3; i++) {
            train(model, &runs[i], &training, (int)steps);
            results[i] = accuracy(model, &test);
        }
        printf("\nTest accuracy after %ld steps\n", steps);
        for (int i = 0; i < 3; i++)
            printf("  %-26s %.2f%%\n", runs[i].title, results[i]);
        printf("An exchange of %d channels among %d processes took %.1f us\n", HIDDEN, size,
               exchange);
    } else {
        train(model, &runs[0], &training, (int)steps);
        train(model, &runs[1], &training, (int)steps);
    }

    syncbn_leave(alone);
    syncbn_leave(everyone);
    dataset_free(&training);
    dataset_free(&test);
    free_on(device, model);
    return EXIT_SUCCESS;
}
