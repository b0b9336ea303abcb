/* The ids of recently encoded texts, so that a conversation's history is encoded only once. */
#pragma once

#include "../text/text.h"
#include "base/buffer.h"

typedef struct Memo Memo;

/* Holds at most about `bytes` of text and ids, and forgets what was not used for longest. */
Memo *memo_new(size_t bytes);
void memo_free(Memo *memo);

/* Appends the segment's ids, if it is known. */
bool memo_recall(Memo *memo, Text segment, IdList *out);
void memo_store(Memo *memo, Text segment, const int32_t *ids, size_t count);
