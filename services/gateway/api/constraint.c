/* The constraint that the reply must meet: its format, its calls and its length of thought. */
#include "grammar/constraint.h"

#include "chat/markup.h"
#include "reading.h"

#define BEGUN "can't be enforced on a reply that the last message begins"

/* Adds a member, and blames `source` if the constraint then can't be enforced. */
static void add_checked(json_object *constraint, const char *key, json_object *value,
                        Field source) {
    json_object_object_add(constraint, key, value);
    if (!field_ok(source))
        return;
    Span json = compact_json(constraint);
    Error error;
    if (json.length > MAX_SCHEMA_BYTES)
        field_invalid(source, "can't be enforced: the schemas together may be at most %d MiB long",
                      MAX_SCHEMA_BYTES >> 20);
    else if (!constraint_check(json.data, json.length, &error))
        field_unsupported(source, "can't be enforced: %s", error.text);
}

/* An object's members may be one level down, under `key`. */
static Field unwrapped(Field object, const char *key) {
    return json_member(object.value, key) ? field_member(object, key) : object;
}

/* The choice of tools, in the shapes of all the dialects */

typedef struct {
    const Conversation *conversation;
    json_object *allowed; /* name -> "function"; empty if all are */
    bool none, required, one_call;
} ToolChoice;

static bool names_a_tool(Field item) {
    Field type = field_member(item, "type");
    return !type.value || field_equals(type, "function") || field_equals(type, "custom") ||
           field_equals(type, "tool");
}

static void allow_tool(Field item, ToolChoice *choice) {
    Field holder = unwrapped(item, "function");
    AUTO(buffer_free) Buffer name = {0};
    field_require(holder, json_type_object);
    tool_read_name(holder, &name);
    json_object *function = json_member(choice->conversation->functions, name.data);
    if (!function)
        field_invalid(field_member(holder, "name"), "is '%.64s', which is not among the tools",
                      name.data);
    json_share(choice->allowed, name.data, function);
}

static void read_allowed_tools(Field subset, ToolChoice *choice) {
    Field mode = field_member(subset, "mode"), tools = field_member(subset, "tools");
    field_require(tools, json_type_array);
    choice->required = field_equals(mode, "required");
    if (!choice->required && !field_equals(mode, "auto"))
        field_invalid(mode, "must be 'auto' or 'required'");
    for (Field tool = {0}; field_next(tools, &tool);)
        if (names_a_tool(tool))
            allow_tool(tool, choice);
    if (!json_object_object_length(choice->allowed))
        field_invalid(tools, "must name a function");
}

static void read_mode(Field field, ToolChoice *choice) {
    bool is_object = field_is(field, json_type_object);
    Field mode = is_object ? field_member(field, "type") : field;
    if (is_object && field_equals(mode, "allowed_tools")) {
        read_allowed_tools(unwrapped(field, "allowed_tools"), choice);
    } else if (is_object && names_a_tool(field)) {
        choice->required = choice->one_call = true;
        allow_tool(field, choice);
    } else if (field_equals(mode, "required") || field_equals(mode, "any")) {
        choice->required = true;
        if (!json_count(choice->conversation->tools))
            field_invalid(field, "requires a call, but there are no tools");
    } else if (field_equals(mode, "none") || field_equals(mode, "auto")) {
        choice->none = field_equals(mode, "none");
    } else if (is_object) {
        field_unsupported(mode, "is '%.64s', but " NO_TOOLS, field_text(mode).data);
    } else {
        field_invalid(field, "must be 'none', 'auto', 'required' or an object");
    }
}

/* Calls are free unless they are listed. A schema would forbid them, so then they always are. */
static void enforce_calls(const Reading *reading, const ToolChoice *choice, Field tools) {
    json_object *constraint = reading->request->constraint, *list = json_object_new_array();
    bool narrowed = json_object_object_length(choice->allowed), any_strict = false;
    json_object_object_foreach(narrowed ? choice->allowed : choice->conversation->functions, name,
                               function) {
        bool strict = json_flag(function, "strict", false);
        json_object *tool = json_object_new_object();
        json_put_text(tool, "name", name);
        if (strict || choice->required)
            json_share(tool, "parameters", json_member(function, "parameters"));
        json_object_object_add(tool, "strict", json_object_new_boolean(strict));
        json_object_array_add(list, tool);
        any_strict |= strict;
    }
    if (any_strict || json_member(constraint, "schema") || choice->required || narrowed) {
        json_put_text(constraint, "call_format", call_markup_of(reading->model->call_format)->name);
        json_put_text(constraint, "calls", choice->required ? "required" : "auto");
        json_object_object_add(constraint, "one_call", json_object_new_boolean(choice->one_call));
        add_checked(constraint, "tools", json_object_get(list), tools);
    }
    json_object_put(list);
}

static void constrain_calls(const Reading *reading) {
    const Conversation *conversation = reading->conversation;
    ToolChoice choice = {.conversation = conversation, .allowed = json_object_new_object()};
    Field field = reading->settings[SETTING_TOOL_CHOICE];
    Field tools = field_member(reading->body, "tools");
    if (field.value &&
        (!reading->is_preset[SETTING_TOOL_CHOICE] || json_count(conversation->tools)))
        read_mode(field, &choice);
    choice.one_call = !field_flag(reading->settings[SETTING_PARALLEL_CALLS], !choice.one_call);
    choice.one_call = field_flag(field_member(field, "disable_parallel_tool_use"), choice.one_call);
    if (!choice.none && json_count(conversation->tools)) {
        if (!reading->model->takes_tools)
            field_unsupported(tools,
                              "can't be used: this model's chat template has no place for tools");
        if (json_member(reading->request->constraint, "regex"))
            field_unsupported(reading->settings[SETTING_REGEX],
                              "can't be used with tools, unless 'tool_choice' is 'none'");
        reading->request->tools = json_object_get(conversation->tools);
        reading->request->one_call = choice.one_call;
        enforce_calls(reading, &choice, tools);
    }
    if (choice.required && conversation->continues)
        field_unsupported(field, BEGUN);
    json_object_put(choice.allowed);
}

/* Content */

typedef struct {
    Field source;       /* the setting that asks for JSON; without a value if none does */
    Field schema;       /* without a value for any object */
    json_object *shown; /* {"name", "description", "schema"}, each if given */
} ResponseFormat;

/* Chat Completions has the schema one level down. The other dialects have it beside the type, and
 * so do llama.cpp's clients, even with "json_object". */
static void read_format(Field field, ResponseFormat *format) {
    Field type = field_member(field, "type"), holder = unwrapped(field, "json_schema");
    if (!field_allow(field, json_type_object) || field_equals(type, "text"))
        return;
    if (!field_equals(type, "json_schema") && !field_equals(type, "json_object"))
        field_invalid(type, "must be 'text', 'json_object' or 'json_schema'");
    format->source = field;
    format->schema = field_member(holder, "schema");
    json_share(format->shown, "name", field_typed(holder, "name", json_type_string).value);
    /* With neither a schema nor a name, the schema is in some place that we don't know. */
    if (field_equals(type, "json_schema") && !format->schema.value &&
        !json_member(holder.value, "name"))
        field_require(format->schema, json_type_object);
    json_share(format->shown, "description",
               field_typed(holder, "description", json_type_string).value);
    json_share(format->shown, "schema", field_typed(holder, "schema", json_type_object).value);
}

/* vLLM and SGLang take it as text too. */
static void read_bare_schema(Field field, ResponseFormat *format) {
    Span text = field_text(field);
    Error error;
    format->source = format->schema = field;
    if (!text.length)
        json_object_get(field.value);
    else if (!(format->schema.value = json_parse_object(text.data, text.length, &error)))
        field_invalid(field, "must be a JSON schema: %s", error.text);
    json_object_object_add(format->shown, "schema", format->schema.value);
    field_require(format->schema, json_type_object);
}

static void constrain_by_regex(const Reading *reading, Field regex, Field format) {
    if (!field_require(regex, json_type_string))
        return;
    if (format.value)
        field_invalid(regex, "can't be used with '%s'", format.path);
    else if (reading->conversation->continues)
        field_unsupported(regex, BEGUN);
    else
        add_checked(reading->request->constraint, "regex", json_object_get(regex.value), regex);
}

static void constrain_content(const Reading *reading, json_object *shown) {
    ResponseFormat format = {.shown = shown};
    json_object *constraint = reading->request->constraint;
    Field outputs = field_member(reading->body, "structured_outputs");
    bool has_regex = !field_is_empty(reading->settings[SETTING_REGEX]);
    bool any_object = field_flag(field_member(outputs, "json_object"), false);
    if (!field_is_empty(reading->settings[SETTING_SCHEMA]))
        read_bare_schema(reading->settings[SETTING_SCHEMA], &format);
    else if (any_object)
        format.source = outputs;
    else if (!has_regex || !reading->is_preset[SETTING_FORMAT])
        read_format(reading->settings[SETTING_FORMAT], &format);
    if (has_regex)
        constrain_by_regex(reading, reading->settings[SETTING_REGEX], format.source);
    else if (format.source.value && reading->conversation->continues)
        field_unsupported(format.source, BEGUN);
    else if (format.schema.value)
        add_checked(constraint, "schema", json_object_get(format.schema.value), format.schema);
    else if (format.source.value)
        add_checked(constraint, "schema", json_tokener_parse("{\"type\": \"object\"}"),
                    format.source);
}

/* The whole */

json_object *constraint_read(Reading *reading) {
    Request *request = reading->request;
    bool is_chat = reading->endpoint != ENDPOINT_COMPLETIONS;
    json_object *constraint = request->constraint = json_object_new_object();
    json_object *shown = json_object_new_object();
    constrain_content(reading, shown);
    if (is_chat)
        constrain_calls(reading);
    /* No answer can follow a call that is required. */
    if (!json_member(constraint, "schema") || json_says(constraint, "calls", "required")) {
        json_object_put(shown);
        shown = NULL;
    }
    if (json_object_object_length(constraint) && request->ignore_eos)
        field_unsupported(field_member(reading->body, "ignore_eos"),
                          "can't be used with a response format or enforced tools");

    int budget = field_count(reading->settings[SETTING_THINKING_BUDGET], -1, -1);
    if (budget >= 0 && !is_chat)
        field_unsupported(reading->settings[SETTING_THINKING_BUDGET], "is only for chats");
    if (budget >= 0)
        json_object_object_add(constraint, "thinking_budget", json_object_new_int(budget));
    if (!json_object_object_length(constraint)) {
        json_object_put(constraint);
        request->constraint = NULL;
    }
    return shown;
}
