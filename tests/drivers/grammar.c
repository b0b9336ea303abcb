/* Constraints and the reply's parser on a pipe, for tests/oracle and the benchmark of masks.
 *
 *     grammar [FOLDER]   with that model's vocabulary, or else a toy one
 *
 * A request is a line of JSON, and so is its answer. It has a "constraint", and one of:
 *
 *     "text"   a reply to follow: gives "accepted", and each token's "microseconds"
 *     "seed"   of a random reply: gives "ended". With "compare", masks are checked against steps
 *
 * Both give the reply as the gateway parses it, and "compile_ms"; or else the refusal, "error". */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "grammar/lexicon.h"
#include "services/gateway/reply/reply.h"
#include "services/tokenizer/tokenizer.h"
#include "tests/support/wander.h"

typedef struct {
    Tokenizer *tokenizer; /* NULL for the toy */
    Lexicon *lexicon;
    int32_t stop_token;
} Driver;

static json_object *string_of(const Buffer *text) {
    Buffer valid = {0};
    utf8_add_repaired(&valid, buffer_text(text), text->length, true);
    json_object *string = json_object_new_string_len(buffer_text(&valid), (int)valid.length);
    buffer_free(&valid);
    return string;
}

static void feed_tokens(const Lexicon *lexicon, const IdList *tokens, ReplyParser *reply,
                        Pieces *out) {
    for (size_t i = 0, length; i < tokens->count; i++) {
        ControlTag tag = tag_of_token(&lexicon->tags, tokens->ids[i]);
        const char *text = (const char *)lexicon_text(lexicon, tokens->ids[i], &length);
        if (tag < TAG_COUNT)
            reply_feed_tag(reply, tag, out);
        else
            reply_feed(reply, (Span){text, length}, out);
    }
}

static void add_parsed(const Lexicon *lexicon, json_object *description, const IdList *tokens,
                       json_object *answer) {
    static const char *const kinds[] = {"reasoning", "content", "call", "arguments", "retract"};
    json_object *listed = json_member(description, "tools"), *tools = json_object_new_array();
    for (size_t i = 0; i < json_count(listed); i++) {
        json_object *tool = json_object_new_object();
        json_object_object_add(tool, "function",
                               json_object_get(json_object_array_get_idx(listed, i)));
        json_object_array_add(tools, tool);
    }
    ReplyParser *reply = reply_new(
        &(ReplyRules){.may_think = json_flag(description, "may_think", false),
                      .in_reasoning = json_flag(description, "in_reasoning", false),
                      .tag_tokens = lexicon->tags.present,
                      .markup = call_markup_named(json_text(description, "call_format", "")),
                      .tools = tools,
                      .calls_enforced = listed,
                      .calls_alone = json_member(description, "schema") ||
                                     strcmp(json_text(description, "calls", ""), "required") == 0,
                      .content_enforced = json_member(description, "schema"),
                      .content_exact = json_member(description, "regex")});
    Pieces pieces = {0};
    feed_tokens(lexicon, tokens, reply, &pieces);
    reply_finish(reply, false, &pieces);
    json_object *list = json_object_new_array();
    for (size_t i = 0; i < pieces.count; i++) {
        json_object *pair = json_object_new_array();
        json_object_array_add(pair, json_object_new_string(kinds[pieces.items[i].kind]));
        json_object_array_add(pair, string_of(&pieces.items[i].text));
        json_object_array_add(list, pair);
    }
    json_object_object_add(answer, "pieces", list);
    pieces_free(&pieces);
    reply_free(reply);
    json_object_put(tools);
}

static void follow(Driver *driver, Constraint *constraint, const char *text, IdList *tokens,
                   json_object *answer) {
    EncodedPrompt prompt;
    Error error;
    if (driver->tokenizer) {
        REQUIRE(
            tokenizer_encode(driver->tokenizer, (Encode){0}, text, strlen(text), &prompt, &error));
        ids_add(tokens, prompt.ids, prompt.count);
    } else {
        wander_spell(driver->lexicon, text, tokens);
    }
    ids_push(tokens, driver->stop_token);
    json_object *times = json_object_new_array();
    ConstraintState state = constraint_start(constraint);
    bool accepted = true;
    for (size_t i = 0; accepted && i < tokens->count; i++) {
        double start = clock_ms();
        const uint32_t *mask = constraint_mask(constraint, state);
        accepted = constraint_step(constraint, &state, tokens->ids[i]);
        json_object_array_add(times, json_object_new_double(1000 * (clock_ms() - start)));
        REQUIRE(accepted == (!mask || mask_has(mask, tokens->ids[i])));
    }
    json_object_object_add(answer, "accepted", json_object_new_boolean(accepted));
    json_object_object_add(answer, "microseconds", times);
}

static void serve(Driver *driver, json_object *request, json_object *answer) {
    json_object *description = json_member(request, "constraint");
    const char *json = json_object_to_json_string_ext(description, JSON_C_TO_STRING_PLAIN);
    const CallMarkup *markup = call_markup_named(json_text(description, "call_format", ""));
    if (!driver->tokenizer && markup != driver->lexicon->markup) {
        lexicon_free(driver->lexicon);
        driver->lexicon = toy_lexicon_for((CallFormat)(markup - call_markups));
    }
    Error error;
    double start = clock_ms();
    Constraint *constraint =
        constraint_new(json, strlen(json), driver->lexicon, &driver->stop_token, 1, &error);
    json_put_number(answer, "compile_ms", clock_ms() - start);
    if (!constraint) {
        json_put_text(answer, "error", error.text);
        return;
    }
    Buffer text = {0};
    IdList tokens = {0};
    if (json_member(request, "text")) {
        buffer_add_text(&text, json_text(request, "text", ""));
        follow(driver, constraint, buffer_text(&text), &tokens, answer);
    } else {
        Wanderer wanderer = {.constraint = constraint,
                             .lexicon = driver->lexicon,
                             .stop_token = driver->stop_token,
                             .random = {.seed = (uint64_t)json_number(request, "seed", 0)},
                             .most_tokens = 20000,
                             .tokens = &tokens,
                             .compare_every = json_flag(request, "compare", false)};
        json_object_object_add(answer, "ended", json_object_new_boolean(wander(&wanderer, &text)));
    }
    add_parsed(driver->lexicon, description, &tokens, answer);
    json_object_object_add(answer, "text", string_of(&text));
    ids_free(&tokens);
    buffer_free(&text);
    constraint_free(constraint);
}

static bool load(Driver *driver, const char *folder, Error *error) {
    if (!(driver->tokenizer = tokenizer_load(folder, NULL, SWITCH_AUTO, error)))
        return false;
    Buffer table = {0};
    tokenizer_write_table(driver->tokenizer, &table);
    driver->lexicon = lexicon_new(table.data, table.length, driver->tokenizer->info.count,
                                  driver->tokenizer->info.call_format);
    driver->stop_token = driver->tokenizer->info.stop_tokens[0];
    buffer_free(&table);
    return true;
}

int main(int argc, char **argv) {
    Driver driver = {.lexicon = argc > 1 ? NULL : toy_lexicon(true), .stop_token = TOY_STOP};
    Error error;
    if (argc > 1 && !load(&driver, argv[1], &error)) {
        fprintf(stderr, "%s\n", error.text);
        return 1;
    }
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        json_object *request, *answer = json_object_new_object();
        REQUIRE(json_parse(line, (size_t)length - 1, &request, &error));
        serve(&driver, request, answer);
        puts(json_object_to_json_string_ext(answer, JSON_C_TO_STRING_PLAIN));
        fflush(stdout);
        json_object_put(answer);
        json_object_put(request);
    }
    free(line);
    lexicon_free(driver.lexicon);
    if (driver.tokenizer)
        tokenizer_free(driver.tokenizer);
    return 0;
}
