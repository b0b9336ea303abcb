/* Checks the messages and tools, and rewrites them in place into the one shape that the tokenizer
 * takes. All else in them passes through, in its order and spelling. */
#include "base/memory.h"
#include "openai.h"

static bool add_part(const Field *part, Buffer *text) {
    Field type = field_member(part, "type");
    if (!field_require(part, json_type_object) || !field_require(&type, json_type_string))
        return false;
    if (field_equals(&type, "image_url")) {
        /* A client resends its history, so a refusal would end the conversation. */
        buffer_add_text(text, "[image omitted]");
        return true;
    }
    if (!field_equals(&type, "text") && !field_equals(&type, "refusal"))
        return field_unsupported(&type, "is '%.64s', which is not supported",
                                 field_text(&type).data);
    Field words = field_member(part, field_text(&type).data);
    if (!field_require(&words, json_type_string))
        return false;
    buffer_add(text, field_text(&words).data, field_text(&words).length);
    return true;
}

static bool flatten_content(const Field *message) {
    Field content = field_member(message, "content");
    if (field_is(&content, json_type_string))
        return true;
    if (content.value && !field_is(&content, json_type_array))
        return field_invalid(&content, "must be a string, an array of parts or null");
    Buffer text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_count(content.value); i++) {
        Field part = field_item(&content, i);
        ok = add_part(&part, &text);
    }
    json_object *flat =
        content.value ? json_object_new_string_len(buffer_text(&text), (int)text.length) : NULL;
    json_object_object_add(message->value, "content", flat);
    buffer_free(&text);
    return ok;
}

static bool unify_reasoning(const Field *message) {
    Field reasoning = field_member(message, "reasoning_content");
    if (!reasoning.value)
        reasoning = field_member(message, "reasoning");
    if (!field_allow(&reasoning, json_type_string))
        return false;
    if (reasoning.value)
        json_object_object_add(message->value, "reasoning_content",
                               json_object_get(reasoning.value));
    else
        json_object_object_del(message->value, "reasoning_content");
    json_object_object_del(message->value, "reasoning");
    return true;
}

/* A tool and a past call have the same outline: {"type", "function": {"name", ...}}. */
static bool check_function(const Field *item, Field *function) {
    Field type = field_member(item, "type");
    if (!field_require(item, json_type_object) || !field_allow(&type, json_type_string))
        return false;
    if (type.value && !field_equals(&type, "function"))
        return field_unsupported(&type, "is '%.64s', and only 'function' is supported",
                                 field_text(&type).data);
    *function = field_member(item, "function");
    Field name = field_member(function, "name");
    return field_require(function, json_type_object) && field_require(&name, json_type_string);
}

static bool check_calls(const Field *message) {
    Field calls = field_member(message, "tool_calls");
    if (!field_allow(&calls, json_type_array))
        return false;
    for (size_t i = 0; i < json_count(calls.value); i++) {
        Field call = field_item(&calls, i), function;
        if (!check_function(&call, &function))
            return false;
        Field arguments = field_member(&function, "arguments");
        if (!field_is(&arguments, json_type_object) && !field_allow(&arguments, json_type_string))
            return false;
    }
    if (!json_count(calls.value))
        json_object_object_del(message->value, "tool_calls"); /* templates test for the key */
    return true;
}

static bool check_role(const Field *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    Field role = field_member(message, "role");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (field_equals(&role, roles[i]))
            return true;
    return field_invalid(&role, "must be system, developer, user, assistant or tool");
}

static bool read_messages(const Field *messages) {
    if (!field_require(messages, json_type_array))
        return false;
    for (size_t i = 0; i < json_count(messages->value); i++) {
        Field message = field_item(messages, i);
        if (!field_require(&message, json_type_object) || !check_role(&message) ||
            !flatten_content(&message) || !unify_reasoning(&message) || !check_calls(&message))
            return false;
    }
    return json_count(messages->value) || field_invalid(messages, "must not be empty");
}

static bool check_tool(const Field *tool) {
    Field function;
    if (!check_function(tool, &function))
        return false;
    Field name = field_member(&function, "name"), strict = field_member(&function, "strict");
    Field parameters = field_member(&function, "parameters");
    if (!field_text(&name).length)
        return field_invalid(&name, "must not be empty");
    if (json_flag(function.value, "strict", false))
        return field_unsupported(&strict, "is not supported: arguments are not constrained");
    return field_allow(&parameters, json_type_object);
}

static bool read_tools(const Field *body, const Capabilities *model, Request *request) {
    Field tools = field_member(body, "tools"), choice = field_member(body, "tool_choice");
    bool parallel = true;
    if (!field_allow(&tools, json_type_array) ||
        !field_read_flag(body, "parallel_tool_calls", &parallel))
        return false;
    if (field_equals(&choice, "required") || field_is(&choice, json_type_object))
        return field_unsupported(&choice, "can't force a call; 'auto' and 'none' are supported");
    if (choice.value && !field_equals(&choice, "auto") && !field_equals(&choice, "none"))
        return field_invalid(&choice, "must be 'auto' or 'none'");
    if (!json_count(tools.value) || field_equals(&choice, "none"))
        return true;
    for (size_t i = 0; i < json_count(tools.value); i++) {
        Field tool = field_item(&tools, i);
        if (!check_tool(&tool))
            return false;
    }
    if (!model->takes_tools)
        return field_unsupported(&tools, "can't be used: this model's chat template has no place "
                                         "for tools");
    request->tools = json_object_get(tools.value);
    request->one_call = !parallel;
    return true;
}

/* reasoning_effort is for the template, like chat_template_kwargs, which win over it. */
static bool read_template_variables(const Field *body, json_object *variables) {
    Field given = field_member(body, "chat_template_kwargs");
    Field thinking = field_member(&given, "enable_thinking");
    Field effort = field_member(body, "reasoning_effort");
    if (!field_allow(&given, json_type_object) || !field_allow(&thinking, json_type_boolean) ||
        !field_allow(&effort, json_type_string))
        return false;
    if (field_equals(&effort, "none"))
        json_object_object_add(variables, "enable_thinking", json_object_new_boolean(false));
    else if (effort.value)
        json_object_object_add(variables, "reasoning_effort", json_object_get(effort.value));
    if (given.value) {
        json_object_object_foreach(given.value, key, value)
            json_object_object_add(variables, key, json_object_get(value));
    }
    return true;
}

bool openai_read_conversation(const Field *body, const Capabilities *model, Request *request) {
    Field messages = field_member(body, "messages");
    json_object *prompt = json_object_new_object(), *variables = json_object_new_object();
    json_object_object_add(prompt, "chat_template_kwargs", variables);
    bool add_generation_prompt = true;
    bool ok = read_messages(&messages) && read_tools(body, model, request) &&
              read_template_variables(body, variables) &&
              field_read_flag(body, "add_generation_prompt", &add_generation_prompt);
    if (ok) {
        json_object_object_add(prompt, "messages", json_object_get(messages.value));
        if (request->tools)
            json_object_object_add(prompt, "tools", json_object_get(request->tools));
        json_object_object_add(prompt, "add_generation_prompt",
                               json_object_new_boolean(add_generation_prompt));
        request->kind = PROMPT_CHAT;
        buffer_add_text(&request->prompt,
                        json_object_to_json_string_ext(prompt, JSON_C_TO_STRING_NOSLASHESCAPE));
    }
    json_object_put(prompt);
    return ok;
}
