#include "tests/bench/gpu.h"
#include "tests/support/daemon.h"

#include <stdlib.h>
#include <string.h>

bool is_brief;

void choose_exchange(int exchange)
{
    setenv("SYNCBN_CUDA_EXCHANGE", exchange == WORDS ? "words" : "fenced", 1);
}

int main(int argc, char **argv)
{
    is_brief = argc > 1 && strcmp(argv[1], "--brief") == 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    daemon_start(NULL);
    struct job *job = job_create(1, NULL);
    job_start_unjoined(job, 0, time_exchanges);
    bool succeeded = job_finish(job);
    for (int exchange = 0; exchange < EXCHANGES && succeeded; exchange++) {
        choose_exchange(exchange);
        succeeded = run_job(1, time_kernels, NULL);
    }
    return daemon_finish(NULL) == 0 && succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
