/* The post_processor of tokenizer.json: the special tokens around a text, or around a pair. */
#pragma once

#include "vocabulary.h"

typedef struct {
    IdList before, between, after; /* the second is empty around one text */
    int second; /* in a pair, token type 1 begins this far into `between`; -1 if it never does */
} Frame;

typedef struct {
    Frame single, pair;
    bool is_given;    /* by a step; else both frames are empty */
    bool lacks_pairs; /* the step's form for them is not one that a Frame can hold */
} Frames;

/* Takes one step, which is no Sequence, into frames that started as zeros. */
bool frames_add(Frames *frames, const Vocab *vocabulary, json_object *step, Error *error);
void frames_free(Frames *frames);
void frame_free(Frame *frame);

static inline size_t frame_length(const Frame *frame) {
    return frame->before.count + frame->between.count + frame->after.count;
}
