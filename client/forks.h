/* Keeps groups out of forked children, such as data loaders. A child that held the socket would
 * hide its parent's death, and one that held the segment would keep its memory. */
#pragma once

#include "client/group.h"

/* The group's descriptors must be valid or -1 from here until sbn_unguard_group. */
void sbn_guard_group(syncbn_group *group);

/* Also closes the descriptors. */
void sbn_unguard_group(syncbn_group *group);
