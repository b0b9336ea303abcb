/* A plan bound to a backend and to this process's mapping of the pools. */
#pragma once

#include "backend/backend.h"
#include "model/plan.h"

typedef struct {
    Backend *backend;
    ModelPlan plan;
    Pool pools[POOL_COUNT];
} Model;

/* Creates the pools, with room for that many pages and slots. */
bool model_create_pools(Model *model, int pages, int slots, Error *error);

/* Releases the pools and closes the backend. A zeroed model is fine. */
void model_close(Model *model);

static inline KvPool model_kv(const Model *model) {
    return plan_kv_pool(&model->plan, model->pools[POOL_PAGES].base);
}

static inline StatePool model_states(const Model *model) {
    return plan_state_pool(&model->plan, model->pools[POOL_SLOTS].base);
}

/* The hidden vector, after the final norm, of the last token that the slot has seen. */
float *model_slot_hidden(const Model *model, int slot);

void model_copy_hidden(const Model *model, float *to, const float *from);
void model_copy_page(const Model *model, int to, int from);
