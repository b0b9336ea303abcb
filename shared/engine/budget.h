/* The memory that a server needs, and how many pages and slots it makes. */
#pragma once

#include "model/model.h"
#include "model/recipe.h"

/* Upper estimates of the bytes that a process holds outside the pools. */
typedef struct {
    double buffers; /* its own, and the backend's scratch */
    double driver;  /* its code, and on a GPU the context, cuBLASLt's kernels and the graphs */
} Footprint;

typedef struct {
    Footprint prefill, decode; /* each worker's */
    Footprint others;          /* the cache, the gateway and the tokenizer together */
} Footprints;

/* Here and below, `model` has its backend and plan, and needs no pools. */
Footprints budget_footprints(const Model *model, const Options *options);

/* What a whole server may use, in bytes. */
typedef struct {
    double bytes;
    double for_weights; /* of that, where they are more exact than they need be */
    bool capped;        /* it is --memory, and not what is free */
} Allowance;

/* For a process that has opened its device. `memory` is the option. */
Allowance budget_allowance(const Backend *backend, uint64_t memory, size_t free_bytes);

/* What may go to more pages and slots, once so many bytes are needed. */
double budget_room(const Allowance *allowance, double needed);

/* What a model's pools would take of that. */
double budget_spare_bytes(const Model *model, const Options *options, int context);

/* The least that serves one request of `context` tokens, in bytes, and what there is. */
typedef struct {
    int context;
    double weights, pages, slots, processes;
    double allowed;
    bool capped; /* `allowed` is --memory, and not what is free */
} Needs;

static inline double needs_total(const Needs *needs) {
    return needs->weights + needs->pages + needs->slots + needs->processes;
}

/* Fails only for a --context that the model lacks. */
bool budget_needs(const Model *model, const Options *options, size_t free_bytes, Needs *needs,
                  Error *error);

/* The same with the smallest format and context that would be chosen unasked. It plans the
 * checkpoint so. */
bool budget_least(Model *model, Checkpoint *checkpoint, const Options *options, size_t free_bytes,
                  Needs *needs, Error *error);

/* Chooses what `options` leave open, and writes it there: the first of q8, q6 and q5 that fits, and
 * then the longest context. If nothing fits it takes the least, for budget_plan() to refuse. Plans
 * the checkpoint accordingly, gives `model` that plan, and logs what it had to give up.
 *
 * A tower gets only the memory that is left then, unless an option asks for images. */
bool budget_settle(Model *model, Checkpoint *checkpoint, Options *options, size_t free_bytes,
                   Error *error);

typedef struct {
    int context, pages, slots;
} Budget;

/* Refuses, with the numbers, a model that doesn't fit `free_bytes` or --memory. */
bool budget_plan(const Model *model, const Options *options, size_t free_bytes, Budget *budget,
                 Error *error);
