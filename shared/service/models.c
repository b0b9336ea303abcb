#include "service/models.h"

#include "checkpoint/hub_cache.h"
#include "model/pipeline.h"

FilePath model_run_dir(const char *server_dir, int index) {
    return file_path("%s/m%d", server_dir, index);
}

static ModelTask task_of(const Options *options) {
    AUTO_FREE char *path = checkpoint_locate(options->model, options->revision, &(Error){0});
    Pipeline pipeline;
    return path && pipeline_read(path, &pipeline, &(Error){0}) ? pipeline.task : TASK_GENERATE;
}

void model_setup(ModelSetup *setup, const Options *server, int index) {
    Options *options = &setup->options;
    *options = options_of_model(server, index, true);
    setup->task = task_of(options);
    if (options_has_several(server) && setup->task != TASK_GENERATE)
        *options = options_of_model(server, index, false);
    options->server_dir = server->run_dir;
    if (options_has_several(server) && server->run_dir) {
        setup->run_dir = model_run_dir(server->run_dir, index);
        options->run_dir = setup->run_dir.text;
    }
}
