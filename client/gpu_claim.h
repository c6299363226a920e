/* Tells a daemon that uses NCCL which GPU it may use for this group. */
#pragma once

#include "proto/message.h"

/* This thread's current device, or else the first that the process can see. Makes no context. */
void sbn_claim_gpu(struct sbn_gpu_claim *claim);
