/* How many pages and slots to make. */
#pragma once

#include "ledger.h"
#include "model/model.h"

typedef struct {
    int context;
    LedgerConfig ledger;
} Budget;

/* `model` has its backend and plan. Refuses, with the numbers, one that doesn't fit `free_bytes`
 * or --memory. */
bool budget_plan(const Model *model, const Options *options, size_t free_bytes, Budget *budget,
                 Error *error);
