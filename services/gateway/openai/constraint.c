/* The constraint that the reply must meet. */
#include "grammar/constraint.h"

#include "parts.h"

/* The tools that may be called */

typedef struct {
    json_object *declared, *allowed; /* names -> "function" objects */
    bool required, narrowed;
} Callable;

static bool allow_tool(const Field *item, Callable *callable) {
    Field function, name;
    if (!tool_read_function(item, &function, &name))
        return false;
    json_object *declared = json_member(callable->declared, field_text(&name).data);
    if (!declared)
        return field_invalid(&name, "is '%.64s', which is not among the tools",
                             field_text(&name).data);
    json_object_object_add(callable->allowed, field_text(&name).data, json_object_get(declared));
    return true;
}

static bool read_allowed_tools(const Field *choice, Callable *callable) {
    Field subset = field_member(choice, "allowed_tools");
    Field mode = field_member(&subset, "mode"), tools = field_member(&subset, "tools");
    if (!field_require(&subset, json_type_object) || !field_require(&tools, json_type_array))
        return false;
    callable->required = field_equals(&mode, "required");
    if (!callable->required && !field_equals(&mode, "auto"))
        return field_invalid(&mode, "must be 'auto' or 'required'");
    for (size_t i = 0; i < json_count(tools.value); i++) {
        Field tool = field_item(&tools, i);
        if (!tool_is_hosted(&tool) && !allow_tool(&tool, callable))
            return false;
    }
    return json_object_object_length(callable->allowed) ||
           field_invalid(&tools, "must name a function");
}

static bool read_tool_choice(const Field *choice, const json_object *tools, Callable *callable) {
    for (size_t i = 0; i < json_count(tools); i++) {
        json_object *function = json_member(json_object_array_get_idx(tools, i), "function");
        const char *name = json_text(function, "name", "");
        if (!json_member(callable->declared, name)) /* the reply's parser takes the first too */
            json_object_object_add(callable->declared, name, json_object_get(function));
    }
    Field type = field_member(choice, "type");
    callable->narrowed = field_is(choice, json_type_object);
    if (field_equals(&type, "allowed_tools"))
        return read_allowed_tools(choice, callable);
    callable->required = callable->narrowed || field_equals(choice, "required");
    if (callable->narrowed)
        return allow_tool(choice, callable);
    return tools || !callable->required || field_invalid(choice, "is 'required', with no tools");
}

/* The constraint */

/* Adds a member, and blames `source` if the constraint then can't be enforced. */
static bool add_checked(json_object *constraint, const char *key, json_object *value,
                        const Field *source) {
    json_object_object_add(constraint, key, value);
    Span json = compact_json(constraint);
    Error error;
    if (json.length > MAX_SCHEMA_BYTES)
        return field_invalid(source,
                             "can't be enforced: the schemas together may be at most %d MiB long",
                             MAX_SCHEMA_BYTES >> 20);
    return constraint_check(json.data, json.length, &error) ||
           field_unsupported(source, "can't be enforced: %s", error.text);
}

/* NULL when calls are free. A schema would forbid them, unless they are listed. */
static json_object *list_enforced(const Callable *callable, bool has_schema) {
    json_object *list = json_object_new_array();
    bool any_strict = false;
    json_object_object_foreach(callable->narrowed ? callable->allowed : callable->declared, name,
                               function) {
        bool strict = json_flag(function, "strict", false);
        json_object *tool = json_object_new_object();
        json_object *parameters = json_member(function, "parameters");
        json_put_text(tool, "name", name);
        if (parameters && (strict || callable->required))
            json_object_object_add(tool, "parameters", json_object_get(parameters));
        json_object_object_add(tool, "strict", json_object_new_boolean(strict));
        json_object_array_add(list, tool);
        any_strict |= strict;
    }
    if (any_strict || has_schema || callable->required || callable->narrowed)
        return list;
    json_object_put(list);
    return NULL;
}

static bool constrain_calls(const Field *body, const Capabilities *model, Request *request) {
    Field tools = field_member(body, "tools"), choice = field_member(body, "tool_choice");
    json_object *constraint = request->constraint;
    Callable callable = {.declared = json_object_new_object(), .allowed = json_object_new_object()};
    bool ok = read_tool_choice(&choice, request->tools, &callable);
    json_object *list =
        ok && request->tools ? list_enforced(&callable, json_member(constraint, "schema")) : NULL;
    if (list) {
        json_put_text(constraint, "call_format",
                      model->call_format == CALL_FORMAT_JSON ? "json" : "xml");
        json_put_text(constraint, "calls", callable.required ? "required" : "auto");
        json_object_object_add(constraint, "one_call", json_object_new_boolean(request->one_call));
        ok = add_checked(constraint, "tools", list, &tools);
    }
    json_object_put(callable.declared);
    json_object_put(callable.allowed);
    return ok;
}

static bool constrain_content(const Field *body, json_object *constraint) {
    Field format = field_member(body, "response_format"), type = field_member(&format, "type");
    if (!field_allow(&format, json_type_object))
        return false;
    if (!format.value || field_equals(&type, "text"))
        return true;
    Field holder = format; /* llama.cpp's clients put a schema beside "json_object" */
    if (field_equals(&type, "json_schema"))
        holder = field_member(&format, "json_schema");
    else if (!field_equals(&type, "json_object"))
        return field_invalid(&type, "must be 'text', 'json_object' or 'json_schema'");
    Field schema = field_member(&holder, "schema");
    if (!field_require(&holder, json_type_object) || !field_allow(&schema, json_type_object))
        return false;
    return add_checked(constraint, "schema",
                       schema.value ? json_object_get(schema.value)
                                    : json_tokener_parse("{\"type\": \"object\"}"),
                       &schema);
}

static bool constrain_thought(const Field *body, json_object *constraint) {
    int budget = -1;
    if (!field_read_count(body, "thinking_token_budget", -1, &budget) ||
        !field_read_count(body, "thinking_budget", -1, &budget))
        return false;
    if (budget >= 0)
        json_object_object_add(constraint, "thinking_budget", json_object_new_int(budget));
    return true;
}

bool constraint_read(const Field *body, const Capabilities *model, bool continues,
                     Request *request) {
    json_object *constraint = request->constraint = json_object_new_object();
    bool chat = request->kind == PROMPT_CHAT;
    if (!constrain_content(body, constraint) || (chat && !constrain_calls(body, model, request)))
        return false;
    if (json_object_object_length(constraint) && request->ignore_eos) {
        Field flag = field_member(body, "ignore_eos");
        return field_unsupported(&flag, "can't be used with a response format or enforced tools");
    }
    if (continues && (json_member(constraint, "schema") ||
                      strcmp(json_text(constraint, "calls", ""), "required") == 0)) {
        Field source = field_member(body, json_member(constraint, "schema") ? "response_format"
                                                                            : "tool_choice");
        return field_unsupported(&source,
                                 "can't be enforced on a reply that the last message begins");
    }
    if (!constrain_thought(body, constraint))
        return false;
    if (!chat && json_member(constraint, "thinking_budget")) {
        bool is_short = json_member(body->value, "thinking_budget");
        Field budget = field_member(body, is_short ? "thinking_budget" : "thinking_token_budget");
        return field_unsupported(&budget, "is only for chats");
    }
    if (!json_object_object_length(constraint)) {
        json_object_put(constraint);
        request->constraint = NULL;
    }
    return true;
}
