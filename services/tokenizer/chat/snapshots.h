/* The places in a prompt at which a later one is likely to part from it. Recurrent state can be
 * reused only from a snapshot, so these are where prefill takes them. */
#pragma once

#include "../bpe/encoder.h"
#include "chat.h"
#include "tokenizer.pb.h"

/* `prompt` is the encoding of `chat`. Fills encoded->snapshot_positions. */
void snapshots_choose(const Chat *chat, const IdList *prompt, Encoder *encoder, Encoded *encoded);
