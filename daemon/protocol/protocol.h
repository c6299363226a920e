/* What daemons and workers tell each other, and the rules that all of them must share. No I/O. */
#pragma once

#include "daemon/protocol/agreement.h"
#include "daemon/protocol/cluster_message.h"
#include "daemon/protocol/fallback.h"
#include "daemon/protocol/hello.h"
#include "daemon/protocol/topology.h"
#include "daemon/protocol/worker_control.h"
