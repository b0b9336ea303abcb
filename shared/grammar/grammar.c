#include "grammar/grammar.h"

#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"
#include "grammar/compiler.h"
#include "grammar/pattern.h"
#include "grammar/types.h"

/* The shape of a call's arguments. In the XML form that is
 *
 *     <parameter=KEY>\nVALUE\n</parameter>\n ... </function>
 *
 * where a string is raw, and any other value is JSON. Only what the reply's parser reads back as
 * a valid value may be written. */

enum { MAX_NAME_BYTES = 256 };

/* Whether the reply's parser reads this as the name of a tool or a parameter. */
static bool arguments_can_name(const char *name) {
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < ' ' || strchr("<>\\", *at))
            return false;
    return *name && strlen(name) <= MAX_NAME_BYTES;
}

/* The types of which the shape admits every value. */
static unsigned types_taken_whole(const Shape *shape) {
    unsigned types = 0, booleans = 0;
    for (uint32_t i = 0; i < shape->literals.count; i++) {
        json_object *value = shape->literals.items[i].json;
        types |= value ? 0 : IS_NULL;
        if (json_object_is_type(value, json_type_boolean))
            booleans |= 1u << json_object_get_boolean(value);
    }
    for (const Form *form = shape->forms; form; form = form->next)
        if (form->kind == FORM_NUMBER && !form->range.bounded)
            types |= form->range.integer ? IS_INTEGER : IS_NUMBER;
    return types | (booleans == 3 ? IS_BOOLEAN : 0);
}

/* The raw strings that come back whole. No line may look like the value's end, and the text must
 * not look like a value of the `mistakable` types. */
static const Dfa *safe_strings(Store *store, unsigned mistakable) {
    static const struct {
        unsigned types;
        const char *pattern;
    } disguises[] = {{IS_NUMBER, "^[ \t\r\n]*-?(0|[1-9]\\d*)(\\.\\d+)?([eE][-+]?\\d+)?[ \t\r\n]*$"},
                     {IS_BOOLEAN, "^[ \t\r\n]*([tT][rR][uU]|[fF][aA][lL][sS])[eE][ \t\r\n]*$"},
                     {IS_NULL, "^[ \t\r\n]*[nN]([uU][lL][lL]|[oO][nN][eE])[ \t\r\n]*$"},
                     {IS_OBJECT, "^[ \t\r\n]*\\{[^]*\\}[ \t\r\n]*$"},
                     {IS_ARRAY, "^[ \t\r\n]*\\[[^]*\\][ \t\r\n]*$"}};
    const Dfa *safe =
        dfa_without(store, &dfa_anything,
                    pattern_builtin(store, "(^|\n)(" XML_END_PARAMETER "|" XML_END_FUNCTION
                                           "|" XML_PARAMETER ")"));
    for (size_t i = 0; i < COUNT_OF(disguises); i++)
        if (mistakable & disguises[i].types)
            safe = dfa_without(store, safe, pattern_builtin(store, disguises[i].pattern));
    return safe;
}

static const StringRule *raw_rule(Store *store, const StringRule *quoted, const Dfa *safe,
                                  uint32_t most) {
    const StringRule *rule = spelling_rule(store, dfa_both(store, quoted->dfa, safe), quoted->least,
                                           MIN(quoted->most, most));
    return rule && spelling_is_possible(rule) ? spelling_raw(rule) : NULL;
}

/* The parser keeps a string that the schema lists, whatever it looks like. Qwen3.5's template
 * writes Python's True, False and None; later ones write JSON's. */
static void add_raw_literal(Store *store, Buffer *words, const Word *literal, const Dfa *safe) {
    json_object *value = literal->json;
    Buffer text = {0};
    if (json_object_is_type(value, json_type_string)) {
        buffer_add(&text, json_object_get_string(value), (size_t)json_object_get_string_len(value));
        if (safe && dfa_matches(safe, text.data, text.length))
            words_add(store, words, &text, *literal);
        buffer_free(&text);
        return;
    }
    buffer_add(&text, literal->text, literal->length);
    words_add(store, words, &text, *literal);
    if (types_of_value(value) & (IS_NULL | IS_BOOLEAN)) {
        buffer_add_text(&text, !value ? "None" : json_object_get_boolean(value) ? "True" : "False");
        words_add(store, words, &text, *literal);
    }
}

static Shape *raw_shape(Compiler *compiler, const Shape *shape, const char *key) {
    static const unsigned types_of_form[] = {
        [FORM_NUMBER] = IS_NUMBER, [FORM_ARRAY] = IS_ARRAY, [FORM_OBJECT] = IS_OBJECT};
    Store *store = &compiler->shapes->store;
    unsigned parsed = types_of_parameter(compiler->root, key, &store->work).types;
    const Dfa *safe = safe_strings(store, parsed & ~types_taken_whole(shape));
    const Dfa *unambiguous = safe_strings(store, 0);
    Shape *raw = shape_new(compiler->shapes);
    raw->schemas = shape->schemas;
    raw->schema_count = shape->schema_count;
    Buffer words = {0};
    for (uint32_t i = 0; i < shape->literals.count && store_spend(store, 1); i++) {
        json_object *value = shape->literals.items[i].json;
        unsigned type = types_of_value(value);
        if (type == IS_NUMBER && range_holds(&(NumberRange){.integer = true}, value))
            type = IS_INTEGER;
        if ((type & (parsed | IS_STRING)) == type)
            add_raw_literal(store, &words, &shape->literals.items[i], unambiguous);
    }
    raw->literals = words_finish(store, &words);
    for (const Form *form = shape->forms; form; form = form->next) {
        Form copy = *form;
        unsigned type = types_of_form[form->kind];
        if (form->kind == FORM_NUMBER && form->range.integer)
            type = IS_INTEGER;
        if (form->kind == FORM_STRING
                ? (copy.string = raw_rule(store, form->string, safe, UNLIMITED)) != NULL
                : (type & parsed) == type)
            shape_add_form(compiler->shapes, raw, &copy);
    }
    return raw;
}

/* False if a required member can't be written. */
static bool make_xml(Compiler *compiler, Form *form) {
    Store *store = &compiler->shapes->store;
    Buffer words = {0}, text = {0};
    bool possible = true;
    for (uint32_t i = 0; i < form->members.count && store_spend(store, 1); i++) {
        Word member = form->members.items[i];
        if (!arguments_can_name(member.name)) {
            possible &= !member.required;
            continue;
        }
        member.value = raw_shape(compiler, member.value, member.name);
        buffer_printf(&text, XML_PARAMETER "%s" XML_AFTER_KEY, member.name);
        words_add(store, &words, &text, member);
    }
    form->members = words_finish(store, &words);
    form->syntax = SYNTAX_XML;
    const OtherMembers *quoted = form->unlisted;
    uint32_t count = form->unlisted_count;
    form->unlisted = store_new(store, count, sizeof *quoted);
    form->unlisted_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        const Dfa *names = pattern_builtin(store, "^[^<>\\\\\\0-\\x1f]+$");
        const StringRule *keys = raw_rule(store, quoted[i].keys, names, MAX_NAME_BYTES / 4);
        if (keys)
            form->unlisted[form->unlisted_count++] =
                (OtherMembers){keys, NULL, raw_shape(compiler, quoted[i].value, NULL),
                               spelling_has_at_least(keys, form->least)};
    }
    return possible;
}

/* `parameters` is the shape of the compiler's root. NULL if the work runs out. */
static Shape *arguments_shape(Compiler *compiler, const Shape *parameters, ArgumentSyntax syntax) {
    bool xml = syntax == SYNTAX_XML;
    Shape *shape = shape_new(compiler->shapes);
    shape->schemas = parameters->schemas;
    shape->schema_count = parameters->schema_count;
    int objects = 0;
    for (const Form *form = parameters->forms; form; form = form->next)
        objects += form->kind == FORM_OBJECT;
    for (const Form *form = parameters->forms; form; form = form->next) {
        if (form->kind != FORM_OBJECT)
            continue;
        Form copy = *form;
        /* Empty `properties` mean no arguments. And the parser would give a key that another
         * branch lists that branch's type. */
        if (form->lists_members || (xml && objects > 1))
            copy.unlisted_count = 0;
        if (!xml || make_xml(compiler, &copy))
            shape_add_form(compiler->shapes, shape, &copy);
    }
    return store_spend(&compiler->shapes->store, 0) || compiler_too_complex(compiler) ? shape
                                                                                      : NULL;
}

/* The arguments of a tool that is not strict. It asked for no enforcement, so nothing in its
 * schema fails a request: what can't be enforced is left out, and the rest holds. The compiler
 * works on a copy of the schema. When it refuses a keyword, that is taken out of the copy, and
 * the one value that it was about is compiled again. Taking one out never loses a valid value,
 * since `not` and `if` go whole, and `oneOf` is read as `anyOf`. */

/* One attempt may use a share of the work that is left, so a failure leaves some for the rest. */
enum { SHARES = 4 };
enum { AMPLE_WORK = 1 << 24, MOST_TYPES = 7 };

static int64_t swap_work(Store *store, int64_t work) {
    int64_t before = store->work;
    store->work = work;
    return before;
}

static int64_t hold_back(Store *store) {
    int64_t held = store->work - MAX(store->work, 0) / SHARES;
    store->work -= held;
    return held;
}

static void give_back(Store *store, int64_t held) {
    store->work = MAX(store->work, 0) + held;
}

/* Every value of those types. Each of the few such shapes is made once, and is not charged for. */
static const Shape *any_of_types(Shapes *shapes, unsigned types, bool gemma) {
    int64_t work = swap_work(&shapes->store, AMPLE_WORK);
    void **memo = store_memo(&shapes->store, gemma ? 'z' : 'y', &types, sizeof types);
    if (!*memo) {
        Error ignored;
        Compiler compiler = {.shapes = shapes, .gemma = gemma, .error = &ignored};
        Branch branch = {.compiler = &compiler, .shape = shape_new(shapes)};
        REQUIRE(branch_add_types(&branch, types));
        branch.shape->literals = words_finish(&shapes->store, &branch.literals);
        branch.shape->expanded = true;
        *memo = branch.shape;
    }
    swap_work(&shapes->store, work);
    return *memo;
}

static const Shape *any_arguments(Shapes *shapes, ArgumentSyntax syntax) {
    int64_t work = swap_work(&shapes->store, AMPLE_WORK);
    void **memo = store_memo(&shapes->store, 'a', &syntax, sizeof syntax);
    if (!*memo) {
        Error ignored;
        Compiler compiler = {.shapes = shapes,
                             .root = json_item(shapes->kept, SCHEMA_TRUE),
                             .gemma = syntax == SYNTAX_GEMMA,
                             .error = &ignored};
        *memo = arguments_shape(&compiler, compiler_run(&compiler), syntax);
    }
    swap_work(&shapes->store, work);
    return *memo;
}

static void become(Shape *shape, const Shape *other) {
    shape->literals = other->literals;
    shape->forms = other->forms;
    shape->expanded = true;
}

/* Shapes may point into what is taken out, so it lives as long as they do. */
static void take_out(Shapes *shapes, json_object *schema, const char *keyword) {
    json_object_array_add(shapes->kept, json_object_get(json_member(schema, keyword)));
    json_object_object_del(schema, keyword);
}

/* Whether a part of a schema may describe a member that is not among `listed`. */
static bool describes_others(json_object *part, const json_object *listed) {
    for (size_t i = 0; i < json_count(part); i++)
        if (describes_others(json_item(part, i), listed))
            return true;
    if (!json_object_is_type(part, json_type_object))
        return false;
    json_object_object_foreach(part, key, member) {
        if (strcmp(key, "properties") != 0 || !json_object_is_type(member, json_type_object)) {
            if (strcmp(key, "$ref") == 0 || describes_others(member, listed))
                return true;
            continue;
        }
        json_object_object_foreach(member, name, schema) {
            (void)schema;
            if (!json_member(listed, name))
                return true;
        }
    }
    return false;
}

static bool is_among(const char *keyword, const char *const *keywords) {
    while (*keywords && strcmp(keyword, *keywords) != 0)
        keywords++;
    return *keywords;
}

/* Members that no schema lists are not written, so those that the keyword would have listed must be
 * let in as others. False if the schema has no such keyword. */
static bool drop_keyword(Shapes *shapes, json_object *schema, const char *keyword) {
    static const char *const listings[] = {"properties", "patternProperties", NULL};
    static const char *const references[] = {"$ref", "$dynamicRef", "$recursiveRef", NULL};
    static const char *const additions[] = {
        "allOf", "anyOf", "oneOf", "dependencies", "dependentSchemas", NULL};
    if (!keyword || !json_object_object_get_ex(schema, keyword, NULL))
        return false;
    json_object *listed = json_member(schema, "properties");
    bool opens =
        is_among(keyword, listings) || is_among(keyword, references) ||
        (is_among(keyword, additions) && describes_others(json_member(schema, keyword), listed)) ||
        (strcmp(keyword, "if") == 0 && (describes_others(json_member(schema, "then"), listed) ||
                                        describes_others(json_member(schema, "else"), listed)));
    take_out(shapes, schema, keyword);
    if (is_among(keyword, listings)) /* it is about the members that those leave over */
        take_out(shapes, schema, "additionalProperties");
    if (opens && !json_member(schema, "additionalProperties"))
        json_object_object_add(schema, "additionalProperties", json_object_new_boolean(true));
    return true;
}

static unsigned types_of_shape(const Shape *shape) {
    unsigned types = IS_ANYTHING;
    for (size_t i = 0; i < shape->schema_count; i++) {
        if (json_count(json_member(shape->schemas[i], "type")) > MOST_TYPES)
            continue;
        bool has_unknown = false;
        unsigned named = types_named(shape->schemas[i], &has_unknown);
        types &= named && !has_unknown ? named : IS_ANYTHING;
    }
    return types;
}

/* Where no one keyword is at fault, only the value's type is enforced. */
static void expand(Compiler *compiler, Shape *shape) {
    Shapes *shapes = compiler->shapes;
    while (!shape->expanded) {
        Shape *last = shapes->last;
        int64_t held = hold_back(&shapes->store);
        compiler->refused = (Keyword){0};
        bool ok = compiler_expand(compiler, shape);
        give_back(&shapes->store, held);
        if (ok)
            return;
        shapes_unlist_after(shapes, last);
        if (!drop_keyword(shapes, compiler->refused.schema, compiler->refused.name))
            become(shape, any_of_types(shapes, types_of_shape(shape), compiler->gemma));
    }
}

static Shape *compile_loosely(Compiler *compiler, json_object *parameters) {
    REQUIRE(json_object_deep_copy(parameters, &compiler->root, NULL) == 0);
    json_object_array_add(compiler->shapes->kept, compiler->root);
    Shape *root = compiler_shape(compiler, &compiler->root, 1);
    for (Shape *shape = root; shape; shape = shape->next)
        expand(compiler, shape);
    return root;
}

static bool may_need_logic(const char *schema) {
    const char *const *start = KEYS("\"not\"", "\"if\"", "\"oneOf\"", "\"dependen");
    while (*start && !strstr(schema, *start))
        start++;
    return *start;
}

/* Negations hold only if nothing is taken out, so such a schema is first tried as a strict one. */
static Shape *compile_whole(Compiler compiler, json_object *parameters) {
    Shape *last = compiler.shapes->last;
    compiler.root = parameters;
    compiler.is_lenient = false;
    int64_t held = hold_back(&compiler.shapes->store);
    Shape *root = compiler_run(&compiler);
    give_back(&compiler.shapes->store, held);
    if (!root)
        shapes_unlist_after(compiler.shapes, last);
    return root;
}

/* As arguments_shape() of the compiled schema, but never NULL. It takes none of the store's work,
 * which is thus left for the schemas that must be enforced. */
static Shape *loosen_arguments(Shapes *shapes, json_object *parameters, ArgumentSyntax syntax) {
    const Shape *anything = any_arguments(shapes, syntax);
    Store *store = &shapes->store;
    size_t bytes;
    const char *text =
        json_object_to_json_string_length(parameters, JSON_C_TO_STRING_PLAIN, &bytes);
    int64_t work = swap_work(store, shapes->spare_work + COMPILE_WORK_PER_BYTE * (int64_t)bytes);

    Error ignored;
    Compiler compiler = {
        .shapes = shapes, .gemma = syntax == SYNTAX_GEMMA, .error = &ignored, .is_lenient = true};
    Shape *root = may_need_logic(text) ? compile_whole(compiler, parameters) : NULL;
    root = root ?: compile_loosely(&compiler, parameters);

    compiler.root = parameters; /* from which the reply's parser takes the types */
    int64_t held = hold_back(store);
    Shape *arguments = arguments_shape(&compiler, root, syntax);
    give_back(store, held);
    if (!arguments)
        become(arguments = shape_new(shapes), anything);
    shapes->spare_work = swap_work(store, work);
    return arguments;
}

/* For such arguments that turn out to admit no value: any value will do for the members at fault,
 * or else any arguments. The shapes must then be measured again. */
static void loosen_impossible(Shapes *shapes, Shape *arguments, ArgumentSyntax syntax) {
    const Shape *anything = any_arguments(shapes, syntax);
    bool mended = false;
    for (Form *form = arguments->forms; form; form = form->next)
        for (Word *member = form->members.items; member < form->members.items + form->members.count;
             member++)
            if (member->required && member->value->height >= MAX_NESTING) {
                member->value = anything->forms->others;
                mended = true;
            }
    if (!mended)
        become(arguments, anything);
}

/* The description */

static json_object *parameters_of(const Grammar *grammar, json_object *tool) {
    if (!grammar->calls_required && !json_flag(tool, "strict", false))
        return json_item(grammar->shapes.kept, SCHEMA_TRUE);
    json_object *parameters = json_member(tool, "parameters");
    return parameters ? parameters : json_item(grammar->shapes.kept, SCHEMA_NO_MEMBERS);
}

static Shape *arguments_of(Grammar *grammar, json_object *tool, Error *error) {
    json_object *parameters = parameters_of(grammar, tool);
    if (!json_flag(tool, "strict", false))
        return loosen_arguments(&grammar->shapes, parameters, grammar->markup->syntax);
    Compiler compiler = {.shapes = &grammar->shapes,
                         .root = parameters,
                         .gemma = grammar->markup->syntax == SYNTAX_GEMMA,
                         .error = error};
    const Shape *shape = compiler_run(&compiler);
    return shape ? arguments_shape(&compiler, shape, grammar->markup->syntax) : NULL;
}

/* Whether the reply's parser would end a tool's name within this one. */
static bool ends_early(const CallMarkup *markup, const char *name) {
    char closer = *markup->after_name;
    return (closer && strchr(name, closer)) ||
           (closer != '"' && closer != '>' && strchr(name, '{'));
}

static bool add_tool(Grammar *grammar, json_object *tool, size_t index, Buffer *words,
                     Error *error) {
    const char *name = json_text(tool, "name", "");
    if (!arguments_can_name(name) || (ends_early(grammar->markup, name)))
        return error_set(error, "the name of tool %zu can't be written in a call", index);
    void **seen = store_memo(&grammar->shapes.store, 't', name, strlen(name));
    if (*seen)
        return true; /* the reply's parser goes by the first of a name */
    *seen = tool;
    Shape *arguments = arguments_of(grammar, tool, error);
    if (!arguments)
        return error_wrap(error, "the parameters of tool '%s'", name);
    Buffer text = {0};
    buffer_add_text(&text, name);
    words_add(&grammar->shapes.store, words, &text,
              (Word){.rank = (uint32_t)index, .json = tool, .value = arguments});
    return true;
}

static bool refuse_impossible(json_object *root, const Shape *shape, Error *error) {
    Compiler compiler = {.root = root, .error = error};
    return compiler_refuse(&compiler, shape_culprit(shape)->schemas[0], NULL,
                           "admits no value that can be written");
}

/* Hand-written tools do contradict themselves. Only a strict one is refused for that. */
static bool check_tools_possible(Grammar *grammar, Error *error) {
    bool loosened = false;
    for (uint32_t i = 0; i < grammar->tools.count; i++) {
        Word tool = grammar->tools.items[i];
        if (tool.value->height < NEVER)
            continue;
        if (json_flag(tool.json, "strict", false)) {
            refuse_impossible(parameters_of(grammar, tool.json), tool.value, error);
            return error_wrap(error, "the parameters of tool '%s'",
                              json_text(tool.json, "name", ""));
        }
        loosen_impossible(&grammar->shapes, tool.value, grammar->markup->syntax);
        loosened = true;
    }
    if (loosened)
        shapes_measure(&grammar->shapes);
    return store_spend(&grammar->shapes.store, 0) ||
           compiler_too_complex(&(Compiler){.error = error});
}

static bool read_regex(Grammar *grammar, json_object *regex, Error *error) {
    Store *store = &grammar->shapes.store;
    const char *fault = "it is no string", *opener = grammar->markup->tags[TAG_THINK];
    const Pattern *pattern =
        !json_object_is_type(regex, json_type_string)
            ? NULL
            : pattern_compile(store, json_object_get_string(regex),
                              (size_t)json_object_get_string_len(regex), MATCHED_WHOLE, &fault);
    const StringRule *rule =
        pattern ? spelling_rule(store, pattern->dfa, pattern->least, pattern->most) : NULL;
    const StringRule *first = rule;
    if (rule && grammar->may_think && opener) {
        const Dfa *thought = dfa_of_term(store, &(Term){WORD, .word = opener}, true);
        first =
            spelling_rule(store, dfa_without(store, rule->dfa, thought), rule->least, rule->most);
    }
    if (!first)
        return error_set(error, "%s", fault);
    grammar->text = spelling_raw(rule);
    grammar->first_text = spelling_raw(first);
    return spelling_is_possible(rule) || error_set(error, "it matches no text");
}

static bool read_description(Grammar *grammar, json_object *description, Error *error) {
    json_object *tools = json_member(description, "tools");
    grammar->markup = call_markup_named(json_text(description, "call_format", ""));
    grammar->free_calls = json_flag(description, "free_calls", false);
    grammar->calls_required = strcmp(json_text(description, "calls", ""), "required") == 0;
    grammar->one_call = json_flag(description, "one_call", false);
    grammar->in_reasoning = json_flag(description, "in_reasoning", false);
    grammar->may_think = json_flag(description, "may_think", false);
    double budget = json_number(description, "thinking_budget", -1);
    grammar->thinking_budget = budget >= 0 && budget < INT32_MAX ? (int32_t)budget : INT32_MAX;
    if (grammar->calls_required && !json_count(tools))
        return error_set(error, "a call is required, but there are no tools");
    json_object *regex = json_member(description, "regex");
    if (regex && (tools || json_member(description, "schema")))
        return error_set(error, "a regex can't be joined with a schema or with tools");
    if (regex)
        return read_regex(grammar, regex, error);

    Buffer words = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_count(tools); i++)
        ok = add_tool(grammar, json_item(tools, i), i, &words, error);
    grammar->tools = words_finish(&grammar->shapes.store, &words);
    Compiler compiler = {.shapes = &grammar->shapes,
                         .root = json_member(description, "schema"),
                         .ordered = true,
                         .error = error};
    if (!ok || (compiler.root && !(grammar->answer = compiler_run(&compiler))))
        return false;
    shapes_measure(&grammar->shapes);
    if (!store_spend(&grammar->shapes.store, 0))
        return compiler_too_complex(&compiler);
    if (grammar->answer && grammar->answer->height == NEVER)
        return refuse_impossible(compiler.root, grammar->answer, error);
    if (grammar->calls_required)
        grammar->answer = NULL;
    return check_tools_possible(grammar, error);
}

bool grammar_compile(Grammar *grammar, const char *json, size_t length, Error *error) {
    *grammar = (Grammar){0};
    shapes_init(&grammar->shapes, COMPILE_WORK + COMPILE_WORK_PER_BYTE * (int64_t)length);
    AUTO_PUT json_object *description = NULL;
    if (utf8_valid_length(json, length) < length)
        return error_set(error, "the schema is not valid UTF-8");
    if (!json_parse(json, length, &description, error))
        return false;
    return json_object_is_type(description, json_type_object)
               ? read_description(grammar, description, error)
               : error_set(error, "a constraint must be a JSON object");
}
