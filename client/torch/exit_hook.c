/* The package's last act. It is in C since Python's exit handlers are not told the exit status, and
 * by the time the C library's are, Python has ended. */
#include <stdio.h>
#include <stdlib.h>
#include <syncbn/syncbn.h>
#include <unistd.h>

/* For on_exit. */
void leave_at_exit(int status, void *group);

void leave_at_exit(int status, void *group)
{
    if (syncbn_leave_at_exit(group, status) == SYNCBN_OK || status != 0)
        return;
    fprintf(stderr, "syncbn: ending the process, which has not noticed that it computes NaN: %s\n",
            syncbn_last_error());
    fflush(NULL);
    _exit(EXIT_FAILURE);
}
