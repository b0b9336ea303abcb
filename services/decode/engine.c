#include "engine.h"

#include "base/memory.h"

bool engine_init(Engine *e, const Model *model, int max_streams, int tree_rows, Error *error) {
    const ModelConfig *config = &model->plan.config;
    int rows = max_streams * tree_rows;
    size_t vector = config->hidden * sizeof(float);
    *e = (Engine){.model = model,
                  .max_streams = max_streams,
                  .tree_rows = tree_rows,
                  .workspace.backend = model->backend,
                  .best = xcalloc(rows, MAX_TOP_K * sizeof(Candidate)),
                  .logit_row = xcalloc(config->vocab, sizeof(float))};
    forward_init(&e->forward, model, &e->workspace, rows, tree_rows > 1 ? rows : 0);
    batcher_init(&e->batcher, &e->workspace, rows, max_streams);
    e->hidden = workspace_add(&e->workspace, rows, vector);
    e->carried = workspace_add(&e->workspace, rows, vector);
    e->chains = workspace_add(&e->workspace, max_streams, vector);
    e->logits = workspace_add(&e->workspace, rows, config->vocab * sizeof(float));
    e->ranked = workspace_add(&e->workspace, rows, MAX_TOP_K * sizeof(Candidate));
    e->indices = workspace_add(&e->workspace, rows, sizeof(int32_t));
    e->paths = workspace_add(&e->workspace, max_streams, sizeof(Path));
    return workspace_check(&e->workspace, error);
}

void engine_free(Engine *e) {
    batcher_free(&e->batcher);
    workspace_free(&e->workspace);
    free(e->best);
    free(e->logit_row);
    ids_free(&e->gather);
}

const int32_t *engine_send_gather(Engine *e) {
    Backend *backend = e->model->backend;
    backend->write(backend, e->indices, e->gather.ids, e->gather.count * sizeof(int32_t));
    e->gather.count = 0;
    return e->indices;
}

bool engine_rank(Engine *e, const float *hidden, int rows, int k, int limit, Error *error) {
    Backend *backend = e->model->backend;
    forward_logits(&e->forward, hidden, rows, e->logits);
    backend->top_k(backend,
                   &(TopKOp){e->logits, rows, e->model->plan.config.vocab, limit, k, e->ranked});
    return backend->read(backend, e->best, e->ranked, sizeof(Candidate) * rows * k, error);
}
