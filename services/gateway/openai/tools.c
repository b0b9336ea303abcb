/* The tools that the prompt shows. */
#include "parts.h"

enum { MAX_TOOLS = 2048 };

static bool check_size(const Field *schema) {
    return compact_json(schema->value).length <= MAX_SCHEMA_BYTES ||
           field_invalid(schema, "may be at most %d MiB long", MAX_SCHEMA_BYTES >> 20);
}

bool tool_is_hosted(const Field *tool) {
    Field type = field_member(tool, "type");
    return field_is(&type, json_type_string) && !field_equals(&type, "function") &&
           !field_equals(&type, "custom") && !json_member(tool->value, "function");
}

bool tool_read_function(const Field *item, Field *function, Field *name) {
    Field type = field_member(item, "type");
    if (!field_require(item, json_type_object) || !field_allow(&type, json_type_string))
        return false;
    if (type.value && !field_equals(&type, "function"))
        return field_unsupported(&type, "is '%.64s', and only 'function' is supported",
                                 field_text(&type).data);
    *function = field_member(item, "function");
    *name = field_member(function, "name");
    return field_require(function, json_type_object) && field_require(name, json_type_string) &&
           (*field_text(name).data || field_invalid(name, "must not be empty"));
}

static bool check_tool(const Field *tool) {
    Field function, name;
    if (!tool_read_function(tool, &function, &name))
        return false;
    Field parameters = field_member(&function, "parameters");
    Field strict = field_member(&function, "strict");
    return field_allow(&strict, json_type_boolean) && field_allow(&parameters, json_type_object) &&
           check_size(&parameters);
}

bool tools_read(const Field *body, const Capabilities *model, Request *request) {
    Field tools = field_member(body, "tools"), choice = field_member(body, "tool_choice");
    if (choice.value && !field_is(&choice, json_type_object) && !field_equals(&choice, "auto") &&
        !field_equals(&choice, "none") && !field_equals(&choice, "required"))
        return field_invalid(&choice, "must be 'none', 'auto', 'required' or an object");
    bool parallel = !json_member(choice.value, "function");
    if (!field_allow(&tools, json_type_array) ||
        !field_read_flag(body, "parallel_tool_calls", &parallel))
        return false;
    if (json_count(tools.value) > MAX_TOOLS)
        return field_invalid(&tools, "may have at most %d tools", MAX_TOOLS);
    for (size_t i = 0; i < json_count(tools.value) && !field_equals(&choice, "none"); i++) {
        Field tool = field_item(&tools, i);
        if (tool_is_hosted(&tool))
            continue;
        if (!check_tool(&tool))
            return false;
        if (!request->tools)
            request->tools = json_object_new_array();
        json_object_array_add(request->tools, json_object_get(tool.value));
    }
    request->one_call = request->tools && !parallel;
    return !request->tools || model->takes_tools ||
           field_unsupported(&tools, "can't be used: this model's chat template has no place "
                                     "for tools");
}
