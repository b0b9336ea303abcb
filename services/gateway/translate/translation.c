#include "translation.h"

#include <stdio.h>

#include "../openai/openai.h"
#include "base/memory.h"

/* Settings */

static void note_origin(Translation *translation, const char *path, const Field *origin) {
    json_put_text(translation->origins, path, origin->path);
}

void translation_set(Translation *translation, const char *key, json_object *value,
                     const Field *origin) {
    json_object_object_add(translation->chat, key, value);
    note_origin(translation, key, origin);
}

void translation_copy(Translation *translation, const char *key, const Field *field) {
    if (field->value)
        translation_set(translation, key, json_object_get(field->value), field);
}

void translation_set_choice(Translation *translation, json_object *value, const Field *origin) {
    translation_set(translation, "tool_choice", value, origin);
    note_origin(translation, "tool_choice.function", origin);
    note_origin(translation, "tool_choice.allowed_tools", origin);
}

void translation_set_schema(Translation *translation, const Field *format) {
    json_object *wrapper = json_object_new_object();
    json_put_text(wrapper, "type", "json_schema");
    json_object_object_add(wrapper, "json_schema", json_object_get(format->value));
    translation_set(translation, "response_format", wrapper, format);
    note_origin(translation, "response_format.json_schema", format);
}

void translation_set_flag(Translation *translation, const char *key, bool value) {
    json_object *variables = json_member(translation->chat, "chat_template_kwargs");
    if (!variables) {
        variables = json_object_new_object();
        json_object_object_add(translation->chat, "chat_template_kwargs", variables);
    }
    if (json_object_is_type(variables, json_type_object) && !json_member(variables, key))
        json_object_object_add(variables, key, json_object_new_boolean(value));
}

/* Tools */

json_object *translation_function(Span name) {
    json_object *outline = json_object_new_object(), *function = json_object_new_object();
    json_put_text(outline, "type", "function");
    json_object_object_add(outline, "function", function);
    json_object_object_add(function, "name", json_of_span(name));
    return outline;
}

bool translation_add_tool(Translation *translation, const Field *origin, const ToolOutline *tool) {
    if (json_object_object_get_ex(translation->unlisted, tool->name.data, NULL))
        return false;
    json_object *outline = translation_function(tool->name);
    json_object *function = json_member(outline, "function");
    if (tool->description.length)
        json_object_object_add(function, "description", json_of_span(tool->description));
    if (tool->parameters)
        json_object_object_add(function, "parameters", json_object_get(tool->parameters));
    if (json_flag(origin->value, "strict", false))
        json_object_object_add(function, "strict", json_object_new_boolean(true));

    char path[64];
    size_t index = json_count(translation->tools);
    Field parameters = field_member(origin, tool->parameters_key);
    snprintf(path, sizeof path, "tools[%zu].function", index);
    note_origin(translation, path, origin);
    snprintf(path, sizeof path, "tools[%zu].function.parameters", index);
    note_origin(translation, path, &parameters);

    json_object_array_add(translation->tools, outline);
    if (!tool->deferred)
        json_object_array_add(translation->listed, json_object_get(outline));
    json_object_object_add(translation->unlisted, tool->name.data,
                           tool->deferred ? json_object_get(function) : NULL);
    return true;
}

void translation_reveal_tool(Translation *translation, const char *name, Buffer *text) {
    json_object *function = json_member(translation->unlisted, name);
    if (!function) {
        buffer_printf(text, "The function %s is available.\n", name);
        return;
    }
    buffer_printf(text, "This function is now available: %s\n", compact_json(function).data);
    json_object_object_add(translation->unlisted, name, NULL);
}

/* History */

static json_object *new_message(const char *role, Span text) {
    json_object *message = json_object_new_object();
    json_put_text(message, "role", role);
    json_object_object_add(message, "content", json_of_span(text));
    return message;
}

static void renew(json_object **slot, json_object *value) {
    json_object_put(*slot);
    *slot = value;
}

static void end_turn(Translation *translation) {
    if (!translation->in_turn)
        return;
    json_object *message = new_message("assistant", span_of(&translation->text));
    if (translation->reasoning.length)
        json_object_object_add(message, "reasoning_content",
                               json_of_span(span_of(&translation->reasoning)));
    if (json_count(translation->calls))
        json_object_object_add(message, "tool_calls", json_object_get(translation->calls));
    json_object_array_add(translation->messages, message);
    buffer_free(&translation->text);
    buffer_free(&translation->reasoning);
    translation->in_turn = false;
}

/* Ends the turn and its results. */
static void end_round(Translation *translation) {
    end_turn(translation);
    if (!json_count(translation->calls) && !json_count(translation->results))
        return;
    json_object *last = NULL;
    for (size_t i = 0; i < json_count(translation->results); i++) {
        json_object *result = json_object_array_get_idx(translation->results, i);
        if (result)
            json_object_array_add(translation->messages, last = json_object_get(result));
    }
    if (translation->asides.length) {
        Buffer text = {0};
        text_add_paragraph(&text, span_of_json(json_member(last, "content")));
        text_add_paragraph(&text, span_of(&translation->asides));
        json_object_object_add(last, "content", json_of_span(span_of(&text)));
        buffer_free(&text);
        buffer_free(&translation->asides);
    }
    renew(&translation->calls, json_object_new_array());
    renew(&translation->places, json_object_new_object());
    renew(&translation->results, json_object_new_array());
}

static void enter_turn(Translation *translation) {
    if (!translation->in_turn)
        end_round(translation);
    translation->in_turn = true;
}

void translation_add_message(Translation *translation, const char *role, Span text) {
    end_round(translation);
    json_object_array_add(translation->messages, new_message(role, text));
}

void translation_add_reasoning(Translation *translation, Span text) {
    if (!text.length)
        return;
    enter_turn(translation);
    text_add_paragraph(&translation->reasoning, text);
}

void translation_add_text(Translation *translation, Span text) {
    if (!text.length)
        return;
    enter_turn(translation);
    text_add_paragraph(&translation->text, text);
}

void translation_add_call(Translation *translation, Span id, Span name, json_object *arguments) {
    enter_turn(translation);
    json_object *call = translation_function(name);
    json_object_object_add(call, "id", json_of_span(id));
    json_object_object_add(json_member(call, "function"), "arguments", arguments);
    json_put_number(translation->places, id.data, (double)json_count(translation->calls));
    json_object_array_add(translation->calls, call);
}

void translation_add_result(Translation *translation, Span id, Span text) {
    end_turn(translation);
    json_object *result = new_message("tool", text);
    json_object_object_add(result, "tool_call_id", json_of_span(id));
    size_t end = MAX(json_count(translation->calls), json_count(translation->results));
    size_t place = (size_t)json_number(translation->places, id.data, (double)end);
    json_object_object_del(translation->places, id.data); /* a second result must not replace it */
    json_object_array_put_idx(translation->results, place, result);
}

bool translation_add_aside(Translation *translation, Span text) {
    if (!json_count(translation->results))
        return false;
    text_add_paragraph(&translation->asides, text);
    return true;
}

/* The whole */

Translation translation_new(const Field *body) {
    static const char *const alike[] = {"temperature",
                                        "top_p",
                                        "top_k",
                                        "min_p",
                                        "repetition_penalty",
                                        "presence_penalty",
                                        "frequency_penalty",
                                        "logit_bias",
                                        "seed",
                                        "ignore_eos",
                                        "cache_salt",
                                        "chat_template_kwargs"};
    Translation translation = {.body = body,
                               .chat = json_object_new_object(),
                               .messages = json_object_new_array(),
                               .origins = json_object_new_object(),
                               .tools = json_object_new_array(),
                               .listed = json_object_new_array(),
                               .unlisted = json_object_new_object(),
                               .calls = json_object_new_array(),
                               .places = json_object_new_object(),
                               .results = json_object_new_array()};
    for (size_t i = 0; i < COUNT_OF(alike); i++) {
        Field field = field_member(body, alike[i]);
        translation_copy(&translation, alike[i], &field);
    }
    return translation;
}

void translation_free(Translation *translation) {
    json_object *const held[] = {translation->chat,  translation->messages, translation->origins,
                                 translation->tools, translation->listed,   translation->unlisted,
                                 translation->calls, translation->places,   translation->results};
    for (size_t i = 0; i < COUNT_OF(held); i++)
        json_object_put(held[i]);
    buffer_free(&translation->reasoning);
    buffer_free(&translation->text);
    buffer_free(&translation->asides);
}

/* Replaces the longest start of the fault's path that has an origin. Its text begins with the path,
 * in quotes. */
static void name_origin(const Translation *translation, Fault *fault) {
    const Fault found = *fault;
    const char *path = found.field;
    size_t length = strlen(path);
    for (size_t cut = length; cut > 0; cut--) {
        if (!strchr(".[", path[cut])) /* the NUL counts too */
            continue;
        char start[sizeof found.field];
        snprintf(start, sizeof start, "%.*s", (int)cut, path);
        const char *origin = json_text(translation->origins, start, NULL);
        if (!origin)
            continue;
        if (strncmp(found.error.text + 1, path, length) == 0)
            fault_format(fault, found.kind, "'%s%s", origin, found.error.text + 1 + cut);
        snprintf(fault->field, sizeof fault->field, "%s%s", origin, path + cut);
        return;
    }
}

/* Makes the prompt again with only the listed tools. All stay callable. */
static bool hide_deferred_tools(Translation *translation, const Field *chat,
                                const Capabilities *model, Request *request) {
    size_t listed = json_count(translation->listed);
    /* With none listed, the prompt would not say how to call one. */
    if (!request->tools || !listed || listed == json_count(translation->tools))
        return true;
    json_object_object_add(chat->value, "tools", json_object_get(translation->listed));
    Request shown = {0};
    bool ok = openai_read_conversation(chat, model, &shown);
    Buffer prompt = request->prompt;
    request->prompt = shown.prompt;
    shown.prompt = prompt;
    request_free(&shown);
    return ok;
}

bool translation_read(Translation *translation, const Capabilities *model, Request *request) {
    end_round(translation);
    Field chat = {.value = translation->chat, .fault = translation->body->fault};
    json_object_object_add(chat.value, "messages", json_object_get(translation->messages));
    json_object_object_add(chat.value, "tools", json_object_get(translation->tools));
    if (openai_read_request(&chat, model, request) &&
        hide_deferred_tools(translation, &chat, model, request))
        return true;
    name_origin(translation, chat.fault);
    return false;
}
