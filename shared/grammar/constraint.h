/* Constrained decoding: which tokens may come next in a reply. docs/reference/constraints.md lists
 * what is enforced. Nothing here does I/O, and one thread at a time may use a lexicon and its
 * constraints.
 *
 * A constraint is described by one JSON object, of which every member is optional:
 *
 *   call_format      a name in call_markups: how the template writes calls and reasoning
 *   tools            [{"name": TEXT, "parameters": SCHEMA, "strict": BOOL}]
 *   calls            "required": the answer is calls alone, with every tool's arguments enforced.
 *                    A token of words after a call ends the reply, and the parser drops it.
 *                    "auto", the default: text is free, but a call that opens names a tool, and
 *                    has valid arguments if that tool is strict
 *   free_calls       there are tools, but none is enforced. A turn may then end with a call in its
 *                    reasoning, which the parser takes out
 *   one_call         the reply ends after its first call
 *   schema           the answer is JSON that this SCHEMA admits, or else calls
 *   regex            in place of a schema and tools: the answer is text that this matches whole.
 *                    Exactly `after_reasoning` of the format comes between reasoning and it
 *   in_reasoning     the prompt ends inside open reasoning
 *   may_think        the reply may open it itself. In Harmony, it begins with a header
 *   thinking_budget  the tokens of reasoning after which its end is forced
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "chat/markup.h"

/* The vocabulary, indexed for masks; one for a worker. It must outlive its constraints. */
typedef struct Lexicon Lexicon;

/* `table` is the payload of a VocabularyInfo (proto/tokenizer.proto), and is copied. Its
 * constraints must be of a format with the same tags. */
Lexicon *lexicon_new(const void *table, size_t bytes, int count, CallFormat format);
void lexicon_free(Lexicon *lexicon);

/* A refusal names the keyword, and where it is. */
bool constraint_check(const char *json, size_t length, Error *error);

typedef struct Constraint Constraint; /* one request's */

Constraint *constraint_new(const char *json, size_t length, Lexicon *lexicon,
                           const int32_t *stop_tokens, int stop_count, Error *error);
void constraint_free(Constraint *constraint);

/* It stays valid for the constraint's life, so a draft tree branches and rolls back by copying. */
typedef struct {
    uint32_t place;
    int32_t thought; /* tokens of reasoning so far */
    uint8_t closing; /* how far a forced end of the reasoning has got; 0 if there is none */
} ConstraintState;

ConstraintState constraint_start(Constraint *constraint);

/* False, with the state unchanged, if the token is not allowed. A stop token is allowed where the
 * reply may end, and only stop tokens follow it there. In reasoning, it ends only the reasoning:
 * its end is then forced, as at the budget. */
bool constraint_step(Constraint *constraint, ConstraintState *state, int32_t token);

/* Steps by a token that was sampled, and gives the one to write. That is the same, but for a stop
 * token that ends only the reasoning, which becomes the first of those that close it. */
int32_t constraint_take(Constraint *constraint, ConstraintState *state, int32_t token);

/* False if every token is allowed here, and after any `ahead` more that are not stop tokens. */
bool constraint_may_bind(const Constraint *constraint, ConstraintState state, int ahead);

/* Bit t % 32 of word t / 32 is set if token t may come next, for the lexicon's `count` tokens; at
 * least one is. NULL if any may. Valid until the next call for a mask of this lexicon. */
const uint32_t *constraint_mask(Constraint *constraint, ConstraintState state);
