#include "daemon/common/wording.h"

#include "proto/text.h"

#include <string.h>

/* A longer list would push the rest of a sentence out. */
enum { MOST_SPANS = 12 };

void rank_set_add(struct rank_set *set, int rank)
{
    set->count += !set->has[rank];
    set->has[rank] = true;
}

void append_ranks(struct sbn_error *sentence, const struct rank_set *set)
{
    const char *before = set->count == 1 ? "rank " : "ranks ";
    for (int rank = 0, spans = 0, named = 0; rank < SBN_MAX_NODE_RANKS; rank++) {
        if (!set->has[rank])
            continue;
        if (spans++ == MOST_SPANS) {
            sbn_error_append(sentence, " and %d more", set->count - named);
            return;
        }
        int first = rank;
        while (rank + 1 < SBN_MAX_NODE_RANKS && set->has[rank + 1])
            rank++;
        sbn_error_append(sentence, "%s%d", before, first);
        if (rank > first)
            sbn_error_append(sentence, "-%d", rank);
        named += rank - first + 1;
        before = ", ";
    }
}

void append_process(struct sbn_error *sentence, int rank, int pid, const char *host)
{
    sbn_error_append(sentence, "rank %d (pid %d on %s)", rank, pid, host);
}

const char *operation_name(uint32_t operation)
{
    if (operation == SBN_OP_MOMENTS)
        return "forward";
    return operation == SBN_OP_SUMS ? "backward" : "sit-out";
}

const char *printable_layer(const struct sbn_header *request, char out[PRINTABLE_LAYER_SIZE])
{
    char name[SBN_LAYER_MAX] = {0};
    memcpy(name, request->layer, request->layer_length % SBN_LAYER_MAX);
    return sbn_printable(out, PRINTABLE_LAYER_SIZE, name);
}

void append_request(struct sbn_error *sentence, const struct sbn_header *request)
{
    char layer[PRINTABLE_LAYER_SIZE];
    if (request->operation == SBN_OP_SIT_OUT)
        sbn_error_append(sentence, "the end of sitting out");
    else
        sbn_error_append(sentence, "%s of layer \"%s\"", operation_name(request->operation),
                         printable_layer(request, layer));
}
