#include "model/model.h"

#include "base/memory.h"

bool model_create_pools(Model *model, int pages, int slots, Error *error) {
    KvPool kv = model_kv(model);
    size_t bytes[POOL_COUNT] = {model->plan.weight_bytes, pages * kv_page_bytes(&kv),
                                slots * model_states(model).slot_bytes};
    for (int i = 0; i < POOL_COUNT; i++)
        if (!model->backend->pool_create(model->backend, MAX(bytes[i], 1), &model->pools[i], error))
            return false;
    return true;
}

void model_close(Model *model) {
    if (!model->backend)
        return;
    for (int i = 0; i < POOL_COUNT; i++)
        if (model->pools[i].base)
            model->backend->pool_release(model->backend, &model->pools[i]);
    model->backend->close(model->backend);
    model->backend = NULL;
}

float *model_slot_hidden(const Model *model, int slot) {
    StatePool states = model_states(model);
    return (float *)((char *)states.slots + slot * states.slot_bytes);
}

void model_copy_hidden(const Model *model, float *to, const float *from) {
    model->backend->copy(model->backend, to, from, model->plan.config.hidden * sizeof *to);
}

void model_copy_page(const Model *model, int to, int from) {
    KvPool kv = model_kv(model);
    size_t bytes = kv_page_bytes(&kv);
    model->backend->copy(model->backend, (char *)kv.pages + to * bytes,
                         (char *)kv.pages + from * bytes, bytes);
}
