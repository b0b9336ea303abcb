/* Messages as clients send them, in a shape that a template takes. Each rule rewrites a message
 * where it stands, so a longer history keeps the prompt of a shorter one as its prefix. */
#include "chat.h"

enum { MAX_ARGUMENT_VALUES = 500000 }; /* in all the calls of a history, as in a request's body */

static json_object *member_of(const Chat *chat, size_t at, const char *key) {
    return json_member(json_item(chat->messages, at), key);
}

/* The `count` messages from `at` as the last of them, with blank lines between. */
static json_object *joined(Run *run, const Chat *chat, size_t at, size_t count) {
    if (count == 1)
        return json_item(chat->messages, at);
    TextBuilder out = builder_new(run);
    for (size_t i = at; i < at + count; i++) {
        builder_write(&out, out.text.length && message_content(chat, i).length ? "\n\n" : "");
        builder_add(&out, message_content(chat, i));
    }
    return message_with_content(chat, at + count - 1, out.text);
}

static void add_hidden(TextBuilder *out, const char *text) {
    builder_add(out, text_from(text, strlen(text), ORIGIN_HIDDEN));
}

/* Text that only spells a tag. The encoder never makes a control token of it, but templates also
 * search a message for tags: Qwen's drops all before a </think>, and takes a user's message
 * inside <tool_response> for no question. A hidden byte within each such tag keeps them from
 * finding it. */

/* The offsets of the two tags of a think block; -1 for none. */
typedef struct {
    ptrdiff_t opener, closer;
} ThinkBlock;

static const ThinkBlock no_block = {-1, -1};

/* Many clients send reasoning back as a block that opens the content. Models close one on a line of
 * its own, so a tag that is only mentioned before that is passed over. */
static ThinkBlock leading_block(const Chat *chat, size_t at) {
    Text content = message_content(chat, at),
         rest = text_trim(content, TRIM_START, is_python_space);
    if (!message_is(chat, at, "assistant") ||
        json_is_true(member_of(chat, at, "reasoning_content")) ||
        !text_starts_with(rest, text_of(THINK_OPENER)))
        return no_block;
    ptrdiff_t line = text_find(content, text_of("\n" THINK_CLOSER), 0);
    ptrdiff_t closer = line >= 0 ? line + 1 : text_find(content, text_of(THINK_CLOSER), 0);
    return closer < 0 ? no_block : (ThinkBlock){content.length - rest.length, closer};
}

static void hide_tags(Run *run, const Chat *chat, size_t message, const char *key,
                      ThinkBlock spared) {
    Text text = text_of_json(member_of(chat, message, key));
    TextBuilder out = builder_new(run);
    size_t done = 0;
    for (size_t at = 0, offset;
         added_find(chat->tags, text_slice(text, at, text.length), &offset);) {
        at += offset;
        bool is_spared = (ptrdiff_t)at == spared.opener || (ptrdiff_t)at == spared.closer;
        text_next(text, &at);
        if (is_spared)
            continue;
        builder_add(&out, text_slice(text, done, at));
        add_hidden(&out, "_"); /* which nothing escapes or recases, so it keeps its origin */
        done = at;
    }
    builder_add(&out, text_slice(text, done, text.length));
    if (done)
        json_set(json_item(chat->messages, message), key, text_to_json(run->arena, out.text));
}

/* Roles, content and calls */

/* A client resends a broken call on every later turn, so it must render, and always alike. */
static json_object *arguments_as_object(Arena *arena, json_object *given, size_t *values_left) {
    json_object *parsed = arena_keep(arena, json_object_get(given)), *object = NULL;
    Text text = text_of_json(given);
    if (json_object_is_type(given, json_type_string)) {
        if (!text_trim(text, TRIM_BOTH, is_python_space).length ||
            json_parse_within(text.bytes, text.length, values_left, &object, &(Error){0}))
            parsed = arena_keep(arena, object);
        /* The gateway ends arguments with a newline if the model laid them out in its own way. */
        if (object && text_ends_with(text, text_of("\n")))
            json_keep_layout(object, text.bytes);
    }
    if (json_object_is_type(parsed, json_type_object))
        return parsed;
    object = arena_object(arena, NULL);
    if (parsed)
        json_set(object, "arguments", given);
    return object;
}

static bool fit_calls(Arena *arena, json_object *calls, size_t *values_left, Error *error) {
    for (size_t i = 0; i < json_count(calls); i++) {
        json_object *function = json_typed(json_item(calls, i), "function", json_type_object);
        if (!function)
            return error_set(error, "tool_calls[%zu] has no function", i);
        json_set(function, "arguments",
                 arguments_as_object(arena, json_member(function, "arguments"), values_left));
    }
    return *values_left ||
           error_set(error, "the arguments of the calls so far hold more than %d JSON values",
                     MAX_ARGUMENT_VALUES);
}

static bool fit_message(Chat *chat, size_t at, size_t *values_left, Error *error) {
    json_object *message = json_item(chat->messages, at);
    const char *const *roles = KEYS("developer", "system", "user", "assistant", "tool"),
                      *const *role = roles;
    while (*role && !message_is(chat, at, *role))
        role++;
    if (!*role)
        return error_set(error, "the role must be system, developer, user, assistant or tool");
    json_set(message, "role", text_to_json(chat->arena, text_of(role == roles ? "system" : *role)));

    /* Templates ask whether these keys are there, not what they hold. */
    if (!json_count(json_member(message, "tool_calls")))
        json_object_object_del(message, "tool_calls");
    if (!json_member(message, "reasoning_content"))
        json_object_object_del(message, "reasoning_content");

    json_object *calls = json_member(message, "tool_calls"),
                *content = json_member(message, "content");
    if (content && !json_object_is_type(content, json_type_string))
        return error_set(error, "the content must be a string or null");
    if (!json_is_true(content))
        json_put_text(message, "content", chat->template->wants_null && calls ? NULL : "");
    return fit_calls(chat->arena, calls, values_left, error);
}

static void merge_and_hide(Run *run, Chat *chat) {
    size_t leading = 0;
    while (message_is(chat, leading, "system"))
        leading++;
    if (leading > 1)
        chat_splice(chat, 0, leading, joined(run, chat, 0, leading));
    for (size_t i = 0; i < json_count(chat->messages); i++) {
        hide_tags(run, chat, i, "content", leading_block(chat, i));
        hide_tags(run, chat, i, "reasoning_content", no_block);
    }
}

/* gpt-oss's template fails on a tool without a description, and on a choice whose default is no
 * string. */
static void fit_harmony_tools(Run *run, Chat *chat) {
    for (size_t i = 0; i < json_count(chat->tools); i++) {
        json_object *function = json_typed(json_item(chat->tools, i), "function", json_type_object),
                    *given;
        json_object *properties = json_member(json_member(function, "parameters"), "properties");
        if (function && !json_member(function, "description"))
            json_put_text(function, "description", "");
        if (!json_member_count(properties))
            continue;
        json_object_object_foreach(properties, name, schema) {
            (void)name;
            if ((json_member(schema, "enum") || json_member(schema, "oneOf")) &&
                json_object_object_get_ex(schema, "default", &given) &&
                !json_object_is_type(given, json_type_string))
                json_set(schema, "default",
                         text_to_json(run->arena, template_json(run, given, false)));
        }
    }
}

bool history_fit(Chat *chat, Error *error) {
    if (chat->template->call_format == CALL_FORMAT_HARMONY &&
        !chat_rewrite(chat, fit_harmony_tools, error))
        return false;
    if (chat->images && !chat_rewrite(chat, images_mark, error))
        return false;
    size_t values_left = MAX_ARGUMENT_VALUES;
    for (size_t i = 0; i < json_count(chat->messages); i++)
        if (!fit_message(chat, i, &values_left, error))
            return error_wrap(error, "messages[%zu]", i);
    return chat_rewrite(chat, merge_and_hide, error);
}

/* Reshaping */

/* Appends to `out` what stands for the message at *at and any that follow, and moves past them. */
typedef void Rule(Run *run, const Chat *chat, size_t *at, json_object *out);

static void apply(Run *run, Chat *chat, Rule *rule) {
    json_object *list = arena_json(chat->arena, "[]");
    for (size_t at = 0; at < json_count(chat->messages);)
        rule(run, chat, &at, list);
    chat->messages = list;
}

/* A copy, which may be changed. */
static json_object *append_copy(const Chat *chat, size_t at, json_object *out) {
    json_object *message = arena_object(chat->arena, json_item(chat->messages, at));
    json_append(out, message);
    return message;
}

static void keep(const Chat *chat, size_t *at, json_object *out) {
    json_append(out, json_item(chat->messages, (*at)++));
}

/* Qwen's templates drop the reasoning before the user's last question, and take a user message for
 * no question if it is inside these tags. Hidden tags keep the prompt so far as it was. */
static void late_system_as_user(Run *run, const Chat *chat, size_t *at, json_object *out) {
    if (!*at || !message_is(chat, *at, "system")) {
        keep(chat, at, out);
        return;
    }
    Text content = message_content(chat, *at);
    if (chat->template->hides_late_system) {
        TextBuilder hidden = builder_new(run);
        add_hidden(&hidden, RESULT_OPENER);
        builder_add(&hidden, text_trim(content, TRIM_BOTH, is_python_space));
        add_hidden(&hidden, RESULT_CLOSER);
        content = hidden.text;
    }
    json_set_all(append_copy(chat, (*at)++, out), message_new(run->arena, "user", content));
}

static json_object *results_as_user(Run *run, const Chat *chat, size_t *at) {
    TextBuilder out = builder_new(run);
    for (; message_is(chat, *at, "tool"); ++*at) {
        builder_write(&out, out.text.length ? "\n" RESULT_OPENER "\n" : RESULT_OPENER "\n");
        builder_add(&out, message_content(chat, *at));
        builder_write(&out, "\n" RESULT_CLOSER);
    }
    return message_new(run->arena, "user", out.text);
}

static void orphans_as_user(Run *run, const Chat *chat, size_t *at, json_object *out) {
    bool after_call = message_is(chat, *at - 1, "tool") || member_of(chat, *at - 1, "tool_calls");
    if (message_is(chat, *at, "tool") && !after_call)
        json_append(out, results_as_user(run, chat, at));
    else
        keep(chat, at, out);
}

static void runs_joined(Run *run, const Chat *chat, size_t *at, json_object *out) {
    size_t start = (*at)++;
    while ((message_is(chat, start, "user") && message_is(chat, *at, "user")) ||
           (message_is(chat, start, "assistant") && message_is(chat, *at, "assistant") &&
            !member_of(chat, *at - 1, "tool_calls")))
        ++*at;
    json_append(out, joined(run, chat, start, *at - start));
}

/* Calls in a family's own format */

static void place_preamble(Run *run, const Chat *chat, size_t *at, json_object *out) {
    Text content = message_content(chat, *at);
    if (!content.length || !member_of(chat, *at, "tool_calls")) {
        keep(chat, at, out);
        return;
    }
    TextBuilder reasoning = builder_new(run);
    if (chat->template->preamble == PREAMBLE_APART) {
        json_object_object_del(append_copy(chat, *at, out), "tool_calls");
    } else {
        builder_add(&reasoning, text_of_json(member_of(chat, *at, "reasoning_content")));
        builder_write(&reasoning, reasoning.text.length ? "\n\n" : "");
        builder_add(&reasoning, content);
    }
    json_object *message = append_copy(chat, (*at)++, out);
    json_put_text(message, "content", "");
    json_set(message, "reasoning_content", text_to_json(run->arena, reasoning.text));
}

/* Of the `count` results from `first`, the one for a call: by its id, else that in its place,
 * unless it has another call's id. SIZE_MAX for none. */
static size_t result_of(Run *run, const Chat *chat, json_object *calls, size_t call, size_t first,
                        size_t count) {
    json_object *id = json_member(json_item(calls, call), "id");
    if (call < count && json_object_equal(id, member_of(chat, first + call, "tool_call_id")))
        return first + call;
    run_spend(run, 4 * (count + json_count(calls)));
    for (size_t i = first; id && i < first + count; i++)
        if (json_object_equal(id, member_of(chat, i, "tool_call_id")))
            return i;
    id = member_of(chat, first + call, "tool_call_id");
    for (size_t i = 0; id && i < json_count(calls); i++)
        if (json_object_equal(id, json_member(json_item(calls, i), "id")))
            return SIZE_MAX;
    return call < count ? first + call : SIZE_MAX;
}

/* These templates write a tool's name in each result, so it gets its call's. gpt-oss's takes one
 * call in a message, with its result next, and reads reasoning as "thinking". */
static void pair_results(Run *run, const Chat *chat, size_t *at, json_object *out) {
    json_object *calls = member_of(chat, *at, "tool_calls");
    if (!calls) {
        keep(chat, at, out);
        return;
    }
    size_t caller = (*at)++, first = *at;
    while (message_is(chat, *at, "tool"))
        ++*at;
    bool is_single = chat->template->call_format == CALL_FORMAT_HARMONY;
    bool *is_paired = arena_zeroed(run->arena, *at - first, sizeof *is_paired);
    for (size_t i = 0; i < json_count(calls); i++) {
        json_object *message = is_single || !i ? append_copy(chat, caller, out) : NULL;
        if (is_single) {
            json_append(json_put_array(message, "tool_calls"), json_item(calls, i));
            if (!i && json_typed(message, "reasoning_content", json_type_string))
                json_set(message, "thinking", json_member(message, "reasoning_content"));
        }
        size_t result = result_of(run, chat, calls, i, first, *at - first);
        if (result != SIZE_MAX && !is_paired[result - first]) {
            is_paired[result - first] = true;
            json_set(append_copy(chat, result, out), "name",
                     json_member(json_member(json_item(calls, i), "function"), "name"));
        }
    }
    for (size_t i = first; i < *at; i++)
        if (!is_paired[i - first])
            json_put_text(append_copy(chat, i, out), "name", "unknown");
}

/* As the model wrote them, after its content. */
static void calls_in_content(Run *run, const Chat *chat, size_t *at, json_object *out,
                             const CallMarkup *markup) {
    json_object *calls = member_of(chat, *at, "tool_calls");
    if (!calls) {
        keep(chat, at, out);
        return;
    }
    bool is_list = *markup->after_list;
    TextBuilder text = builder_new(run);
    builder_add(&text, message_content(chat, *at));
    for (size_t i = 0; i < json_count(calls); i++) {
        json_object *function = json_member(json_item(calls, i), "function");
        builder_write(&text, is_list ? "" : text.text.length ? "\n" : "");
        builder_write(&text, is_list && i ? markup->between_calls : markup->tags[TAG_CALL]);
        builder_write(&text, i ? "" : markup->before_list);
        /* The format has the name's quotes, which its JSON brings too. */
        builder_add(&text,
                    text_slice(text_of(markup->before_name), 0, strlen(markup->before_name) - 1));
        builder_add(&text, template_json(run, json_member(function, "name"), true));
        builder_write(&text, markup->after_name + 1);
        builder_write(&text, " ");
        builder_add(&text, template_json(run, json_member(function, "arguments"), true));
        builder_write(&text, markup->after_arguments);
        builder_write(&text, is_list ? "" : markup->tags[TAG_END_CALL]);
    }
    builder_write(&text, markup->after_list);
    json_object *written = append_copy(chat, (*at)++, out);
    json_set(written, "content", text_to_json(run->arena, text.text));
    json_object_object_del(written, "tool_calls");
}

static void own_calls_as_text(Run *run, const Chat *chat, size_t *at, json_object *out) {
    calls_in_content(run, chat, at, out, &call_markups[chat->template->call_format]);
}

/* Tools for a template that has no place for them, or none that the gateway could read back. In the
 * JSON call format, the definitions end the system message, calls end their assistant's, and each
 * run of results is a user's. */

static const char introduction[] = "You can call these tools:\n";
static const char instructions[] =
    "\nTo call a tool, reply in exactly this form:\n" CALL_OPENER JSON_BEFORE_NAME
    "\"tool_name\"" JSON_AFTER_NAME " {\"parameter\": \"value\"}" JSON_AFTER_ARGUMENTS CALL_CLOSER
    "\n"
    "Take the values from the conversation. If no tool is needed, answer in plain text.";

static void define_tools(Run *run, Chat *chat) {
    bool has_system = message_is(chat, 0, "system");
    TextBuilder out = builder_new(run);
    builder_add(&out, has_system ? message_content(chat, 0) : text_of(""));
    builder_write(&out, out.text.length ? "\n\n" : "");
    builder_write(&out, introduction);
    for (size_t i = 0; i < json_count(chat->tools); i++) {
        json_object *tool = json_item(chat->tools, i),
                    *function = json_typed(tool, "function", json_type_object);
        builder_add(&out, template_json(run, function ? function : tool, false));
        builder_write(&out, "\n");
    }
    builder_write(&out, instructions);
    chat_splice(chat, 0, has_system, message_new(run->arena, "system", out.text));
    chat->tools = NULL;
}

static void calls_as_text(Run *run, const Chat *chat, size_t *at, json_object *out) {
    if (message_is(chat, *at, "tool"))
        json_append(out, results_as_user(run, chat, at));
    else
        calls_in_content(run, chat, at, out, &call_markups[CALL_FORMAT_JSON]);
}

void history_reshape(Run *run, Chat *chat) {
    const ChatTemplate *template = chat->template;
    bool alternates = chat->repair >= REPAIR_ALTERNATION;
    if (template->late_system_as_user || alternates)
        apply(run, chat, late_system_as_user);
    if (chat->tools_as_text || chat->repair >= REPAIR_TOOLS) {
        if (chat->tools)
            define_tools(run, chat);
        apply(run, chat, calls_as_text);
    }
    if (chat->repair >= REPAIR_OPENING)
        chat_splice(chat, message_is(chat, 0, "system"), 0,
                    message_new(run->arena, "user", text_of("")));
    if (alternates || template->drops_orphans)
        apply(run, chat, orphans_as_user);
    if (alternates)
        apply(run, chat, runs_joined);
    if (template->calls_in_content)
        apply(run, chat, own_calls_as_text);
    if (template->preamble != PREAMBLE_STAYS)
        apply(run, chat, place_preamble);
    if (template->call_format == CALL_FORMAT_GEMMA || template->call_format == CALL_FORMAT_HARMONY)
        apply(run, chat, pair_results);
    if (template->system_as_user && message_is(chat, 0, "system")) {
        size_t taken = 1 + message_is(chat, 1, "user");
        Text content = text_of_json(json_member(joined(run, chat, 0, taken), "content"));
        chat_splice(chat, 0, taken, message_new(run->arena, "user", content));
    }
}
