#include "model/traffic.h"

#include "base/memory.h"

uint64_t traffic_of_weight(Weight weight) {
    return (uint64_t)weight.rows * (format_code_bytes(weight.format, weight.columns) +
                                    format_scale_bytes(weight.format, weight.columns));
}

Traffic traffic_of_layer(const ModelPlan *plan, const LayerPlan *layer, int entries) {
    LayerPlan copy = *layer;
    Weight *weights[LAYER_WEIGHTS];
    plan_layer_weights(&copy, weights);
    Traffic traffic = {0};
    for (int i = 0; i < LAYER_WEIGHTS; i++)
        traffic.weights += traffic_of_weight(*weights[i]);
    KvPool kv = plan_kv_pool(plan, NULL);
    StatePool states = plan_state_pool(plan, NULL);
    if (layer->is_delta)
        traffic.state = delta_layer_floats(&states) * sizeof(float);
    else
        traffic.kv = 2 * kv_block_bytes(&kv) / PAGE_TOKENS * kv.kv_heads * entries;
    return traffic;
}

Traffic traffic_of_pass(const ModelPlan *plan, int entries) {
    Traffic pass = {.weights = traffic_of_weight(plan->norm) + traffic_of_weight(plan->head)};
    for (int i = 0; i < plan->config.layers; i++) {
        Traffic layer = traffic_of_layer(plan, &plan->layers[i], entries);
        pass =
            (Traffic){pass.weights + layer.weights, pass.kv + layer.kv, pass.state + layer.state};
    }
    return pass;
}

Traffic traffic_of_mtp(const ModelPlan *plan, int entries) {
    if (!plan->has_mtp)
        return (Traffic){0};
    const MtpPlan *mtp = &plan->mtp;
    Traffic traffic = traffic_of_layer(plan, &mtp->layer, entries);
    traffic.weights += traffic_of_weight(mtp->embedding_norm) +
                       traffic_of_weight(mtp->hidden_norm) + traffic_of_weight(mtp->fc) +
                       traffic_of_weight(mtp->norm);
    return traffic;
}

uint64_t traffic_of_head_row(const ModelPlan *plan) {
    return traffic_of_weight(plan->head) / plan->head.rows;
}

double traffic_row_flops(const ModelPlan *plan) {
    double flops = 0;
    for (const LayerPlan *layer = plan->layers; layer < plan->layers + plan->config.layers;
         layer++) {
        Weight matrices[LAYER_MATRICES];
        plan_layer_matrices(layer, matrices);
        for (size_t i = 0; i < COUNT_OF(matrices); i++)
            flops += 2.0 * matrices[i].rows * matrices[i].columns;
    }
    return flops;
}
