/* Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research): 28 by 28 grey images of 10 classes.
 */
#pragma once

#include <stdint.h>

enum { PIXELS = 28 * 28, CLASSES = 10 };

struct dataset {
    int count;
    uint8_t (*images)[PIXELS];
    uint8_t *labels;
};

/* `part` is "train" or "t10k". Exits if the files cannot be read. */
struct dataset dataset_load(const char *directory, const char *part);
void dataset_free(struct dataset *dataset);
