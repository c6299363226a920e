/* Simulated streams. Each is a thread that works through its queue behind the host. */
#pragma once

#include "tests/sim/kernel.h"

/* An error while any stream is capturing, as CUDA's calls that wait or allocate are. */
cudaError_t sim_refuse_during_capture(void);
