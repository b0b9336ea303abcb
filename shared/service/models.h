/* The models of one server. Each has its own tokenizer, cache and workers, which meet in a run
 * folder of their own, where the gateway holds a lock too. With one model that is the server's run
 * folder; with several it is m0, m1... within that. */
#pragma once

#include "base/file.h"
#include "base/options.h"
#include "bus.pb.h"

/* It points into itself, and so can't be copied. */
typedef struct {
    Options options; /* the model's own, with its run folder */
    ModelTask task;  /* TASK_GENERATE if its files can't be read */
    FilePath run_dir;
} ModelSetup;

/* `server` must have a run folder only if the result's is used. Beside others, a pooling model
 * takes only those options of a model that name it. */
void model_setup(ModelSetup *setup, const Options *server, int index);

/* How the models share the memory: see engine/shares.h. It is in the server's run folder. */
#define SHARES_FILE "memory.shares"

FilePath model_run_dir(const char *server_dir, int index);
