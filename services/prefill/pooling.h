/* What the prefill worker does for a model that embeds or reranks. */
#pragma once

#include "engine/worker.h"

extern const WorkerKind pooling_worker;
