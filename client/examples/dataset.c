#include "dataset.h"

#include <arpa/inet.h>
#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

/* An IDX file is a type and the sizes, as big-endian words, and then the bytes. */
static void *read_idx(const char *directory, const char *part, const char *kind, int dims,
                      int *count)
{
    enum { TYPE_BYTES = 0x800, MOST_ITEMS = 1000000 };
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s-%s-idx%d-ubyte.gz", directory, part, kind, dims);
    gzFile file = gzopen(path, "rb");
    if (!file)
        err(EXIT_FAILURE, "cannot open %s", path);

    uint32_t header[4] = {0, 0, htonl(1), htonl(1)};
    size_t item_size = dims == 1 ? 1 : PIXELS;
    if (gzfread(header, (dims + 1) * sizeof *header, 1, file) != 1 ||
        ntohl(header[0]) != (uint32_t)(TYPE_BYTES + dims) || ntohl(header[1]) < 1 ||
        ntohl(header[1]) > MOST_ITEMS || (size_t)ntohl(header[2]) * ntohl(header[3]) != item_size)
        errx(EXIT_FAILURE, "%s does not hold Fashion-MNIST's %s", path, kind);
    *count = (int)ntohl(header[1]);
    void *items = calloc(*count, item_size);
    if (!items || gzfread(items, item_size, *count, file) != (size_t)*count)
        errx(EXIT_FAILURE, "cannot read all of %s", path);
    gzclose(file);
    return items;
}

struct dataset dataset_load(const char *directory, const char *part)
{
    struct dataset dataset;
    int labelled;
    dataset.images = read_idx(directory, part, "images", 3, &dataset.count);
    dataset.labels = read_idx(directory, part, "labels", 1, &labelled);
    if (labelled != dataset.count)
        errx(EXIT_FAILURE, "%s has %d %s images and %d labels", directory, dataset.count, part,
             labelled);
    return dataset;
}

void dataset_free(struct dataset *dataset)
{
    free(dataset->images);
    free(dataset->labels);
}
