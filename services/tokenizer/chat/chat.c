#include "chat.h"

/* Messages */

bool message_is(const Chat *chat, size_t at, const char *role) {
    return json_is(json_member(json_item(chat->messages, at), "role"), role);
}

Text message_content(const Chat *chat, size_t at) {
    return text_of_json(json_member(json_item(chat->messages, at), "content"));
}

/* The role is trusted: some templates build a control token from it. */
json_object *message_new(Arena *arena, const char *role, Text content) {
    json_object *message = arena_object(arena, NULL);
    json_set(message, "role", text_to_json(arena, text_of(role)));
    json_set(message, "content", text_to_json(arena, content));
    return message;
}

json_object *message_with_content(const Chat *chat, size_t at, Text content) {
    json_object *message = arena_object(chat->arena, json_item(chat->messages, at));
    json_set(message, "content", text_to_json(chat->arena, content));
    return message;
}

void chat_splice(Chat *chat, size_t at, size_t replaced, json_object *message) {
    json_object *list = arena_json(chat->arena, "[]");
    for (size_t i = 0; i < json_count(chat->messages) + 1 - replaced; i++)
        json_append(list,
                    i == at ? message : json_item(chat->messages, i < at ? i : i - 1 + replaced));
    chat->messages = list;
}

/* Rendering */

bool chat_rewrite(Chat *chat, void (*change)(Run *, Chat *), Error *error) {
    Run run = run_new(chat->arena, chat->input_bytes, error);
    if (setjmp(run.escape))
        return false;
    change(&run, chat);
    return true;
}

bool chat_render(const Chat *given, Text *out, Error *error) {
    Chat chat = *given;
    if (!chat_rewrite(&chat, history_reshape, error) ||
        !chat_rewrite(&chat, images_as_parts, error))
        return false;
    json_object *variables = arena_object(chat.arena, chat.settings);
    json_set(variables, "messages", chat.messages);
    json_set(variables, "tools", chat.tools);
    json_object_object_add(variables, "add_generation_prompt",
                           json_object_new_boolean(chat.opens_reply));
    if (!template_render(chat.template->compiled, variables, chat.input_bytes, chat.arena, out,
                         error))
        return false;
    *out = text_without_hidden(chat.arena, *out);
    return true;
}

/* Some templates take these histories and write them wrongly. Qwen3.5's puts a result that comes
 * first outside any turn. */
static bool lacks_opening(const Chat *chat) {
    bool has_user = false;
    for (size_t i = 0; i < json_count(chat->messages) && !has_user; i++)
        has_user = message_is(chat, i, "user");
    return (chat->template->needs_user && !has_user) || message_is(chat, 0, "tool");
}

/* With the least repair up to `most` after which the template takes the chat. */
static bool render_repaired(Chat *chat, Repair most, Text *out, Error *error) {
    chat->repair = lacks_opening(chat) ? REPAIR_OPENING : REPAIR_NONE;
    bool ok = chat_render(chat, out, error);
    while (!ok && ++chat->repair <= most)
        ok = chat_render(chat, out, &(Error){0});
    return ok;
}

/* Adds to the content of message `at`, after `gap` if it has any. */
static void append_to(Run *run, Chat *chat, size_t at, const char *gap, Text more) {
    TextBuilder content = builder_new(run);
    builder_add(&content, message_content(chat, at));
    builder_write(&content, content.text.length ? gap : "");
    builder_add(&content, more);
    chat_splice(chat, at, 1, message_with_content(chat, at, content.text));
}

static void add_mark(Run *run, Chat *chat) {
    append_to(run, chat, json_count(chat->messages) - 1, "", text_of(SAMPLE_WORD));
}

/* Renders a copy that `instruct` has changed, if given. A begun reply ends the prompt, so that the
 * model goes on from there: a mark after it shows where to cut, and keeps a template from trimming
 * its end. */
static bool render_turn(Chat *chat, void (*instruct)(Run *, Chat *), Repair most, Text *out,
                        Error *error) {
    Chat copy = *chat;
    if ((instruct && !chat_rewrite(&copy, instruct, error)) ||
        (chat->is_begun && !chat_rewrite(&copy, add_mark, error)) ||
        !render_repaired(&copy, most, out, error))
        return false;
    chat->repair = copy.repair;
    if (!chat->is_begun)
        return true;
    while (out->length && !text_ends_with(*out, text_of(SAMPLE_WORD)))
        out->length--;
    if (!out->length)
        return error_set(error, "it leaves out the last message, so no reply can continue that");
    out->length -= strlen(SAMPLE_WORD);
    return true;
}

/* The instruction that shows a model the schema of its answer. It ends the conversation, since
 * the next request's history won't have it: all before it is then as it would be without. */

static void add_labelled(TextBuilder *out, const char *label, Text text) {
    builder_write(out, text.length ? label : "");
    builder_add(out, text);
}

static Text instruction_for(Run *run, const Chat *chat) {
    json_object *format = chat->response_format, *schema = json_member(format, "schema");
    TextBuilder out = builder_new(run);
    builder_write(&out,
                  chat->tools ? "Unless you call a tool, answer in JSON." : "Answer in JSON.");
    add_labelled(&out, "\nName of the format: ", text_of_json(json_member(format, "name")));
    add_labelled(&out, "\nDescription: ", text_of_json(json_member(format, "description")));
    if (schema)
        add_labelled(&out, "\nThe answer must be an instance of this JSON Schema:\n",
                     template_json(run, schema, true));
    return out.text;
}

static void instruct_apart(Run *run, Chat *chat) {
    chat_splice(chat, response_format_place(chat), 0,
                message_new(run->arena, "system", instruction_for(run, chat)));
}

static void instruct_in_last(Run *run, Chat *chat) {
    append_to(run, chat, response_format_place(chat) - 1, "\n\n", instruction_for(run, chat));
}

static size_t shared_bytes(Text a, Text b) {
    size_t shared = 0;
    while (shared < MIN(a.length, b.length) && a.bytes[shared] == b.bytes[shared])
        shared++;
    return shared;
}

/* An instruction is out of place in a tool's result or the assistant's words, so after those it is
 * a message of its own, unless that makes the template rewrite what came before. */
bool chat_render_request(Chat *chat, Repair most, Text *out, Error *error) {
    if (!chat->response_format)
        return render_turn(chat, NULL, most, out, error);
    size_t place = response_format_place(chat);
    Chat separate = *chat;
    if (!render_turn(chat, place ? instruct_in_last : instruct_apart, most, out, error))
        return false;
    Text without, apart;
    Error ignored;
    if ((message_is(chat, place - 1, "tool") || message_is(chat, place - 1, "assistant")) &&
        render_turn(chat, NULL, most, &without, &ignored) &&
        render_turn(&separate, instruct_apart, most, &apart, &ignored) &&
        shared_bytes(without, apart) >= shared_bytes(without, *out))
        *out = apart;
    return true;
}
