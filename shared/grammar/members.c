/* The form of an object: its listed members, and the kinds of others. */
#include <string.h>

#include "base/memory.h"
#include "grammar/compiler.h"
#include "grammar/types.h"

/* Keys */

/* A key in SYNTAX_GEMMA needs quotes for these, a backslash or a control character. */
#define NOT_IN_BARE_KEY "]<:{}[,\"' "
enum { MAX_BARE_KEY = 64 }; /* characters */

void branch_write_string(const Branch *branch, Buffer *out, json_object *string) {
    if (!branch->compiler->gemma) {
        buffer_add_text(out,
                        json_object_to_json_string_ext(string, JSON_C_TO_STRING_NOSLASHESCAPE));
        return;
    }
    buffer_add_text(out, QUOTE_MARK);
    buffer_add(out, json_object_get_string(string), (size_t)json_object_get_string_len(string));
    buffer_add_text(out, QUOTE_MARK);
}

void branch_write_key(const Branch *branch, Buffer *out, const char *name) {
    bool is_bare = branch->compiler->gemma && *name && strlen(name) <= MAX_BARE_KEY;
    for (const char *at = name; is_bare && *at; at++)
        is_bare = (uint8_t)*at >= ' ' && *at != '\\' && !strchr(NOT_IN_BARE_KEY, *at);
    AUTO_PUT json_object *key = json_object_new_string(name);
    if (is_bare)
        buffer_add_text(out, name);
    else
        branch_write_string(branch, out, key);
    buffer_add_byte(out, ':');
}

/* patternProperties */

enum { MAX_KEY_PATTERNS = 64 };

typedef struct {
    size_t owner; /* among the branch's schemas */
    const Dfa *sure, *possible;
    json_object *value;
} KeyPattern;

typedef struct {
    KeyPattern items[MAX_KEY_PATTERNS];
    size_t count;
} KeyPatterns;

/* A bit for each pattern: those that a key matches in every dialect, and in any. */
typedef struct {
    uint64_t sure, possible;
} Matched;

static bool read_patterns(const Branch *branch, KeyPatterns *patterns) {
    patterns->count = 0;
    for (size_t i = 0; i < branch->count; i++) {
        Keyword source = {branch->schemas[i], "patternProperties"};
        json_object *given = json_member(source.schema, source.name);
        if (!given)
            continue;
        if (!json_object_is_type(given, json_type_object) ||
            patterns->count + json_member_count(given) > MAX_KEY_PATTERNS)
            return compiler_refuse(branch->compiler, source.schema, source.name,
                                   "must be an object of at most 64 patterns");
        json_object_object_foreach(given, text, value) {
            const Pattern *sure =
                branch_pattern(branch, source, text, strlen(text), FOUND_UNCOUNTED);
            const Pattern *possible =
                sure ? branch_pattern(branch, source, text, strlen(text), FOUND_BY_ANY) : NULL;
            if (!possible)
                return false;
            patterns->items[patterns->count++] = (KeyPattern){i, sure->dfa, possible->dfa, value};
        }
    }
    return true;
}

static Matched match_name(const Branch *branch, const KeyPatterns *patterns, const char *name) {
    Matched matched = {0};
    size_t length = strlen(name);
    store_spend(store_of(branch), patterns->count * length);
    for (size_t i = 0; i < patterns->count; i++) {
        matched.sure |= (uint64_t)dfa_matches(patterns->items[i].sure, name, length) << i;
        matched.possible |= (uint64_t)dfa_matches(patterns->items[i].possible, name, length) << i;
    }
    return matched;
}

/* Members */

/* `name` is NULL for a member that no schema lists. */
static Shape *member_shape(const Branch *branch, const KeyPatterns *patterns, const char *name,
                           Matched matched) {
    json_object *parts[MAX_BRANCH_SCHEMAS + MAX_KEY_PATTERNS];
    size_t count = 0, next = 0;
    store_spend(store_of(branch), branch->count * (2 + (name ? strlen(name) / 16 : 0)));
    for (size_t i = 0; i < branch->count; i++) {
        json_object *schema = branch->schemas[i];
        json_object *own = name ? json_member(json_member(schema, "properties"), name) : NULL;
        bool is_additional = !own;
        for (; next < patterns->count && patterns->items[next].owner == i; next++) {
            is_additional &= !(matched.sure >> next & 1);
            if (matched.possible >> next & 1)
                parts[count++] = patterns->items[next].value;
        }
        parts[count] = is_additional ? json_member(schema, "additionalProperties") : own;
        count += parts[count] != NULL;
    }
    return compiler_shape(branch->compiler, parts, count);
}

/* What `propertyNames` admits. It holds only strings, so expanding it here can't recurse. */
static Shape *key_shape(const Branch *branch) {
    json_object *parts[MAX_BRANCH_SCHEMAS + 1] = {
        json_item(branch->compiler->shapes->kept, SCHEMA_STRING)};
    size_t count = 1;
    for (size_t i = 0; i < branch->count; i++)
        if ((parts[count] = json_member(branch->schemas[i], "propertyNames")))
            count++;
    Shape *keys = compiler_shape(branch->compiler, parts, count);
    return compiler_expand_now(branch->compiler, keys) ? keys : NULL;
}

static bool admits_key(Store *store, const Shape *keys, json_object *key) {
    bool found = shape_forms_admit(keys, key);
    for (uint32_t i = 0; !found && i < keys->literals.count; i++)
        found = same_value(store, key, keys->literals.items[i].json);
    return found;
}

/* Of the member that the schema's simple `not` forbids, or NULL. */
static const char *absent_name(json_object *schema) {
    return json_object_get_string(json_item(logic_simple_not(schema, "required"), 0));
}

static bool is_absent(const Branch *branch, const char *name) {
    bool found = false;
    for (size_t i = 0; i < branch->count && !found; i++)
        found =
            absent_name(branch->schemas[i]) && strcmp(absent_name(branch->schemas[i]), name) == 0;
    return found;
}

/* Dependencies and conditions lead to many such branches. */
static bool requires_absent(const Branch *branch, json_object *names) {
    bool found = false;
    for (size_t i = 0; i < branch->count && !found; i++)
        found = absent_name(branch->schemas[i]) &&
                json_flag(names, absent_name(branch->schemas[i]), false);
    return found;
}

static void list_name(const Branch *branch, json_object *names, const char *name, bool required) {
    store_spend(store_of(branch), 8 + strlen(name) / 4);
    if (required || !json_member(names, name))
        json_object_object_add(names, name, json_object_new_boolean(required));
}

/* Fills an object with the names of the members, in order, and whether each is required. */
static bool list_names(const Branch *branch, const Shape *keys, json_object *names) {
    for (size_t i = 0; i < branch->count && store_spend(store_of(branch), 1); i++) {
        json_object *schema = branch->schemas[i], *listed = json_member(schema, "properties");
        if (!listed)
            continue;
        if (!json_object_is_type(listed, json_type_object))
            return compiler_refuse(branch->compiler, schema, "properties", "must be an object");
        json_object_object_foreach(listed, name, member) {
            (void)member;
            list_name(branch, names, name, false);
        }
    }
    for (uint32_t i = 0; i < keys->literals.count; i++)
        list_name(branch, names, json_object_get_string(keys->literals.items[i].json), false);
    for (size_t i = 0; i < branch->count && store_spend(store_of(branch), 1); i++) {
        json_object *schema = branch->schemas[i], *required = json_member(schema, "required");
        if (absent_name(schema))
            list_name(branch, names, absent_name(schema), false);
        for (size_t j = 0; j < json_count(required); j++) {
            json_object *name = json_item(required, j);
            if (!json_object_is_type(name, json_type_string) ||
                strlen(json_object_get_string(name)) != (size_t)json_object_get_string_len(name))
                return compiler_refuse(branch->compiler, schema, "required", "must list names");
            list_name(branch, names, json_object_get_string(name), true);
        }
    }
    return json_object_object_length(names) <= MAX_MEMBERS ||
           branch_refuse(branch, "properties", "has more than 1024 members");
}

static void add_members(const Branch *branch, const Shape *keys, const KeyPatterns *patterns,
                        json_object *names, Form *form) {
    Store *store = store_of(branch);
    Buffer words = {0}, text = {0};
    uint32_t last_required = 0;
    json_object_object_foreach(names, name, required) {
        if (!store_spend(store, 8))
            break;
        AUTO_PUT json_object *key = json_object_new_string(name);
        Word member = {.rank = form->ranks++,
                       .name = store_copy(store, name, strlen(name) + 1),
                       .required = json_object_get_boolean(required),
                       .waits_for = form->ordered ? last_required : 0};
        if (admits_key(store, keys, key) && !is_absent(branch, name)) {
            member.value = member_shape(branch, patterns, name, match_name(branch, patterns, name));
        } else {
            member.value = shape_new(branch->compiler->shapes);
            member.value->expanded = true;
        }
        form->required_count += member.required;
        last_required = member.required ? form->ranks : last_required;
        branch_write_key(branch, &text, name);
        words_add(store, &words, &text, member);
    }
    form->members = words_finish(store, &words);
}

const Dfa *dfa_of_names(Store *store, const Words *words) {
    AUTO_FREE Term *terms = xcalloc(2 * words->count + 1, sizeof *terms);
    Term *any = terms;
    any->kind = SET;
    for (uint32_t i = 0; i < words->count; i++, any += 2) {
        any[1] = (Term){WORD, .word = words->items[i].name};
        any[2] = (Term){CHOICE, any, .right = any + 1};
    }
    return dfa_of_term(store, &(Term){SEQUENCE, any, .right = &(Term){.kind = END}}, true);
}

/* Members that are not listed. Their keys are split by each pattern in turn, and one that the
 * dialects disagree on is not written. */
typedef struct {
    const Branch *branch;
    const KeyPatterns *patterns;
    const StringRule *keys;
    const Form *form;
    bool writes_unmatched;
    Buffer kinds; /* of OtherMembers */
} KeySplit;

static bool add_kind(KeySplit *split, const Dfa *dfa, uint64_t matched) {
    const Branch *branch = split->branch;
    Store *store = store_of(branch);
    const StringRule *keys = spelling_rule(store, dfa, split->keys->least, split->keys->most);
    if (keys && split->form->distinct)
        keys = spelling_canonical(store, keys);
    const StringRule *bare =
        keys && branch->compiler->gemma
            ? rule_narrowed(store, keys, "^[^\\" NOT_IN_BARE_KEY "\\\\\\0-\\x1f]+$", MAX_BARE_KEY)
            : keys;
    if (!bare)
        return compiler_too_complex(branch->compiler);
    if (!spelling_is_possible(keys))
        return true;
    if (split->kinds.length == MAX_ALTERNATIVES * sizeof(OtherMembers))
        return branch_refuse(branch, "patternProperties", "leads to too many alternatives");
    bool has_bare = branch->compiler->gemma && spelling_is_possible(bare);
    OtherMembers kind = {keys, has_bare ? spelling_raw(bare) : NULL,
                         member_shape(branch, split->patterns, NULL, (Matched){matched, matched}),
                         spelling_has_at_least(has_bare ? bare : keys, split->form->least)};
    buffer_add(&split->kinds, &kind, sizeof kind);
    return true;
}

static bool split_keys(KeySplit *split, const Dfa *dfa, size_t next, uint64_t matched) {
    Store *store = store_of(split->branch);
    if (!dfa)
        return compiler_too_complex(split->branch->compiler);
    if (dfa_is_empty(dfa))
        return true;
    if (next == split->patterns->count)
        return (!matched && !split->writes_unmatched) || add_kind(split, dfa, matched);
    const KeyPattern *pattern = &split->patterns->items[next];
    return split_keys(split, dfa_both(store, dfa, pattern->sure), next + 1,
                      matched | 1ull << next) &&
           ((!matched && !split->writes_unmatched && next + 1 == split->patterns->count) ||
            split_keys(split, dfa_without(store, dfa, pattern->possible), next + 1, matched));
}

static bool add_unlisted(const Branch *branch, const Shape *keys, const KeyPatterns *patterns,
                         bool writes_unmatched, Form *form) {
    if (!keys->forms || (!writes_unmatched && !patterns->count))
        return true;
    if (keys->forms->next)
        return branch_refuse(branch, "propertyNames",
                             "can't be enforced with several kinds of string");
    Store *store = store_of(branch);
    KeySplit split = {branch, patterns, keys->forms->string, form, writes_unmatched, {0}};
    const Dfa *dfa = split.keys->dfa;
    if (form->members.count)
        dfa = dfa_without(store, dfa, dfa_of_names(store, &form->members));
    bool ok = split_keys(&split, dfa, 0, 0);
    form->unlisted = store_copy(store, split.kinds.data, split.kinds.length);
    form->unlisted_count = (uint32_t)(split.kinds.length / sizeof(OtherMembers));
    buffer_free(&split.kinds);
    return ok;
}

/* Members that a schema neither lists nor has a pattern for are written only if it has no others or
 * too few, or asks for them. */
bool branch_add_object(const Branch *branch, Shape *into) {
    Form form = {FORM_OBJECT, .ordered = branch->compiler->ordered};
    const Shape *keys = key_shape(branch);
    AUTO_PUT json_object *names = json_object_new_object();
    KeyPatterns patterns;
    if (!keys ||
        !branch_read_counts(branch, "minProperties", "maxProperties", &form.least, &form.most) ||
        !list_names(branch, keys, names) || !read_patterns(branch, &patterns))
        return false;
    if (requires_absent(branch, names))
        return true;
    add_members(branch, keys, &patterns, names, &form);
    form.others = member_shape(branch, &patterns, NULL, (Matched){0});
    form.has_patterns = patterns.count;
    form.distinct = form.least > MAX(1, form.required_count);
    bool asks = branch_has(branch, "propertyNames") || branch_has(branch, "additionalProperties");
    form.lists_members = branch_has(branch, "properties") && !asks && !patterns.count &&
                         form.members.count >= form.least;
    bool closed = (form.lists_members && form.members.count) || (patterns.count && !asks);
    for (size_t i = 0; i < branch->count; i++)
        closed |= !json_flag(branch->schemas[i], "additionalProperties", true);
    return add_unlisted(branch, keys, &patterns, !closed, &form) &&
           (MAX(form.least, form.required_count) > form.most ||
            branch_add_form(branch, into, &form));
}
