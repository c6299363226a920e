#include "client/gpu_claim.h"

#include "proto/cuda_driver.h"

#include <stdio.h>

void sbn_claim_gpu(struct sbn_gpu_claim *claim)
{
    struct sbn_cuda_driver cuda;
    struct sbn_error error;
    int device = 0;
    bool failed =
        sbn_cuda_driver_load(&cuda, &error) ||
        (cuda.current_device(&device) != 0 &&
         sbn_cuda_driver_check(&cuda, cuda.device_at(&device, 0), "find a GPU", &error)) ||
        sbn_cuda_driver_check(&cuda, cuda.device_uuid(claim->uuid, device), "identify the GPU",
                              &error);
    claim->known = true;
    snprintf(claim->problem, sizeof claim->problem, "%.*s", (int)sizeof claim->problem - 1,
             failed ? error.text : "");
}
