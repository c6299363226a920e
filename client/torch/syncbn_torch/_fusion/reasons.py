"""Why a call of a layer was not fused. Each completes "not fused, since", for `summary`."""

NOTHING_FOLLOWS = "no addition or activation that syncbn has comes next"
USED_AGAIN = "other code uses the value, or might change a tensor that backward would need"
IN_A_BLOCK = (
    "the value is assigned inside a with or try block; nest the two calls in one expression"
)
HOOKED = "a hook would see the value; remove the hook"
WRAPPED = "a tool has replaced the function that comes next"
DEBUGGED = "a debugger, a tracing function or anomaly detection is on"
WATCHED = "a dispatch mode, a function mode or a tracer is active"
CHECKPOINTED = "a checkpoint with use_reentrant=False is around it"
MASKED = "a mask applies"
APEX = "it has channel_last; pass z, and name its activation"
ODD_INPUT = "the input is a tensor subclass, or is not dense"
# A forward that is further out, and cannot be followed, explains these two better.
RETURNED = "the model returns the value, or passes it to code that fusion does not follow"
NOT_REACHED = "the call is in code that fusion does not follow, such as a helper function"
