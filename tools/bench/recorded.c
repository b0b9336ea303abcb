#include "recorded.h"

#include "../model/tokenizer_link.h"
#include "base/memory.h"
#include "checkpoint/hub_cache.h"
#include "engine/sizes.h"
#include "model/device.h"
#include "model/load.h"

/* Tokenizing */

/* The turn's prompt, or with `reply` the chat that it ends. */
static bool encode(TokenizerLink *link, const TraceConversation *conversation, int turn,
                   json_object *reply, Error *error) {
    AUTO_PUT json_object *chat = json_object_new_object();
    json_object *messages = trace_messages(conversation, turn),
                *settings = json_object_new_object();
    if (reply)
        json_object_array_add(messages, json_object_get(reply));
    json_object_object_add(settings, "enable_thinking", json_object_new_boolean(false));
    json_object_object_add(chat, "messages", messages);
    json_object_object_add(chat, "tools", json_object_get(conversation->turns[turn].tools));
    json_object_object_add(chat, "chat_template_kwargs", settings);
    json_object_object_add(chat, "add_generation_prompt", json_object_new_boolean(!reply));
    return tokenizer_link_chat(link, chat, error);
}

/* Up to `most`, which is no more than the second has. */
static size_t shared_length(const IdList *first, const IdList *second, size_t most) {
    size_t length = 0;
    while (length < MIN(first->count, most) && first->ids[length] == second->ids[length])
        length++;
    return length;
}

/* What `link->ids` adds to the prompt, through the first stop token. */
static void take_reply(const TokenizerLink *link, RecordedTurn *turn) {
    const IdList *whole = &link->ids;
    size_t at = shared_length(&turn->prompt, whole, whole->count);
    for (bool stopped = false; at < whole->count && !stopped; at++) {
        ids_push(&turn->reply, whole->ids[at]);
        for (size_t i = 0; i < link->info.stop_tokens_count; i++)
            stopped |= whole->ids[at] == link->info.stop_tokens[i];
    }
}

static bool record_turn(TokenizerLink *link, const TraceConversation *conversation, int number,
                        RecordedTurn *turn, Error *error) {
    if (!encode(link, conversation, number, NULL, error))
        return false;
    ids_add(&turn->prompt, link->ids.ids, link->ids.count);
    ids_add(&turn->phrases, link->answer.encoded.phrases, link->answer.encoded.phrases_count);

    AUTO_PUT json_object *reply = NULL;
    REQUIRE(json_object_deep_copy(conversation->turns[number].recorded, &reply, NULL) == 0);
    json_object_object_del(reply, "reasoning_content");
    if (!encode(link, conversation, number, reply, error))
        return false;
    take_reply(link, turn);
    return turn->reply.count > 0 || error_set(error, "the chat template leaves out the reply");
}

static bool record(TokenizerLink *link, const Selection *selection, Recording *recording,
                   Error *error) {
    recording->vocabulary = link->info.count;
    for (int index = 0; index < selection->trace.count; index++) {
        const TraceConversation *conversation = &selection->trace.conversations[index];
        for (int number = 0; number < selection_turns(selection, index); number++) {
            if (!conversation->turns[number].recorded)
                continue;
            recording->turns =
                xrealloc(recording->turns, (size_t)(recording->count + 1) * sizeof(RecordedTurn));
            RecordedTurn *turn = &recording->turns[recording->count++];
            *turn = (RecordedTurn){.conversation = index};
            if (!record_turn(link, conversation, number, turn, error))
                return error_wrap(error, "%s, turn %d", conversation->id, number + 1);
        }
    }
    return true;
}

bool recording_make(Recording *recording, const Options *options, const Selection *selection,
                    Error *error) {
    *recording = (Recording){0};
    TokenizerLink link;
    if (!tokenizer_link_open(&link, options, error))
        return false;
    bool ok = record(&link, selection, recording, error);
    tokenizer_link_close(&link);
    return ok;
}

void recording_free(Recording *recording) {
    for (int i = 0; i < recording->count; i++) {
        ids_free(&recording->turns[i].prompt);
        ids_free(&recording->turns[i].reply);
        ids_free(&recording->turns[i].phrases);
    }
    free(recording->turns);
    *recording = (Recording){0};
}

/* Teacher forcing */

/* The two after it take turns to hold the snapshot that the next turn starts from. */
enum { OWN_SLOT = 0, SLOTS = 3 };

static bool load(Model *model, const Options *options, int pages, Error *error) {
    AUTO_FREE char *folder = checkpoint_locate(options->model, options->revision, error);
    Backend *backend = model->backend =
        folder ? device_open(options->backend, options, error) : NULL;
    Checkpoint *checkpoint = backend ? checkpoint_open(folder, backend, options, error) : NULL;
    if (checkpoint)
        model->plan = checkpoint->plan;
    bool ok = checkpoint && config_check_generates(&model->plan.config, error) &&
              model_create_pools(model, pages, SLOTS, error) &&
              checkpoint_load(checkpoint, backend, model->pools[POOL_WEIGHTS].base,
                              options->threads, error);
    checkpoint_close(checkpoint);
    return ok;
}

static bool check_ids(const IdList *ids, const Model *model, Error *error) {
    for (size_t i = 0; i < ids->count; i++)
        if (ids->ids[i] >= model->plan.config.vocab)
            return error_set(error, "the tokenizer gives the id %d, which the model lacks",
                             ids->ids[i]);
    return true;
}

bool forced_target_open(ForcedTarget *target, const Options *options, const Recording *recording,
                        Error *error) {
    size_t longest = 0, longest_reply = 0;
    for (const RecordedTurn *t = recording->turns; t < recording->turns + recording->count; t++) {
        longest = MAX(longest, t->prompt.count + t->reply.count);
        longest_reply = MAX(longest_reply, t->reply.count);
    }
    *target =
        (ForcedTarget){.lease = {.partial_page = -1, .source_slot = NO_SLOT, .slot = OWN_SLOT}};
    if (longest > MAX_CONTEXT)
        return error_set(error, "a turn has %zu tokens, and the most is %d", longest, MAX_CONTEXT);
    int pages = (int)CEIL_DIV(longest + MAX_TREE_NODES, PAGE_TOKENS);
    for (int page = 0; page < pages; page++)
        target->lease.pages[page] = page;
    Model *model = &target->model;
    if (!load(model, options, pages, error))
        return false;
    for (const RecordedTurn *t = recording->turns; t < recording->turns + recording->count; t++)
        if (!check_ids(&t->prompt, model, error) || !check_ids(&t->reply, model, error))
            return false;

    int chunk_rows = prefill_chunk_rows(options, &model->plan, model->backend);
    target->workspace.backend = model->backend;
    forward_init(&target->forward, model, &target->workspace, chunk_rows, 0);
    batcher_init(&target->batcher, &target->workspace, chunk_rows, 1);
    target->hidden = workspace_add(&target->workspace, 1 + longest_reply,
                                   model->plan.config.hidden * sizeof(float));
    target->prefiller = prefiller_new(model, chunk_rows, error);
    return target->prefiller && workspace_check(&target->workspace, error);
}

void forced_target_close(ForcedTarget *target) {
    prefiller_free(target->prefiller);
    batcher_free(&target->batcher);
    workspace_free(&target->workspace);
    model_close(&target->model);
}

static bool read_prompt(ForcedTarget *target, const IdList *ids, int kept, Error *error) {
    Lease *lease = &target->lease;
    lease->snapshots_count = kept > lease->cached;
    lease->snapshots[0] = (PlannedSnapshot){kept, lease->source_slot == 1 ? 2 : 1};
    for (Prompt prompt = {lease, ids->ids, (int)ids->count, .computed = lease->cached};
         prompt.computed < prompt.count;)
        if (!prefiller_step(target->prefiller, &prompt, error))
            return false;
    if (kept != lease->cached) {
        lease->source_slot = lease->snapshots_count ? lease->snapshots[0].slot : NO_SLOT;
        lease->cached = lease->snapshots_count ? kept : 0;
    }
    return true;
}

bool forced_target_read(ForcedTarget *target, const RecordedTurn *turn, const RecordedTurn *next,
                        Error *error) {
    const Model *model = &target->model;
    /* Short of the next one's end, since a prefill needs a token to compute. */
    size_t kept = next ? shared_length(&turn->prompt, &next->prompt, next->prompt.count - 1) : 0;
    if (!read_prompt(target, &turn->prompt, (int)kept, error))
        return false;
    model_copy_hidden(model, target->hidden, model_slot_hidden(model, OWN_SLOT));
    for (size_t done = 0, rows; done < turn->reply.count; done += rows) {
        rows = MIN(turn->reply.count - done, (size_t)target->forward.max_rows);
        batcher_begin(&target->batcher);
        batcher_add_sequence(&target->batcher, target->lease.pages,
                             (int)(turn->prompt.count + done), OWN_SLOT, false);
        batcher_add_chain(&target->batcher, turn->reply.ids + done, (int)rows);
        forward_target(&target->forward, &target->batcher.ops, batcher_send(&target->batcher),
                       target->hidden + (1 + done) * model->plan.config.hidden);
        batcher_run(&target->batcher);
    }
    return model->backend->finish(model->backend, error);
}
