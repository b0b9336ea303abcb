/* Drafting with the model's MTP head. */
#pragma once

#include "engine.h"

typedef struct {
    TreeShape shape;   /* the most; no steps means no drafts */
    float least_chain; /* a chain that is less likely than this takes no further step */
    float least_node;  /* a node that is less likely than this is left out */
} DraftPolicy;

DraftPolicy draft_policy(const Options *options, const Model *model);

/* Gives each stream its tree, and brings its MTP rows up to date. */
bool drafter_draft(Engine *engine, const DraftPolicy *policy, Stream *const *streams, int count,
                   Error *error);

/* Writes the MTP rows that a stream's computed ids still lack, for whoever reuses its pages. */
void drafter_settle(Engine *engine, const Stream *stream);
