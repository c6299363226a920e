/* Lists of structs that have `prev` and `next`. A list is a pointer to its first item, or NULL. The
 * first item's `prev` is the last item, whose `next` is NULL. conda-forge, from which the portable
 * wheel is built, lacks utlist, and the lists of sys/queue.h cannot start as zeros. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is a declarator */
/* Declares `item`. The body may remove that item. */
#define FOR_EACH(item, list)                                                                       \
    for (__typeof__(*(list)) *item = (list), *item##_next;                                         \
         item && (item##_next = item->next, true); item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* With a `successor` of NULL, the item goes last. */
#define INSERT(list, item, successor)                                                              \
    do {                                                                                           \
        __typeof__(item) added = (item), follower = (successor);                                   \
        __typeof__(item) neighbour = follower ? follower : (list);                                 \
        added->next = follower;                                                                    \
        added->prev = neighbour ? neighbour->prev : added;                                         \
        *(follower == (list) ? &(list) : &added->prev->next) = added;                              \
        if (neighbour)                                                                             \
            neighbour->prev = added;                                                               \
    } while (0)

#define APPEND(list, item) INSERT(list, item, NULL)

#define REMOVE(list, item)                                                                         \
    do {                                                                                           \
        __typeof__(item) removed = (item);                                                         \
        assert(list);                                                                              \
        (removed->next ? removed->next : (list))->prev = removed->prev;                            \
        *(removed == (list) ? &(list) : &removed->prev->next) = removed->next;                     \
    } while (0)
