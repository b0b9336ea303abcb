#include "access.h"

#include "operators.h"

void require_defined(Run *run, Value value) {
    if (value.kind != VALUE_UNDEFINED)
        return;
    if (value.text.length)
        run_fail(run, "'%.*s' is undefined", TEXT_SHOWN(value.text));
    run_fail(run, "a value is undefined");
}

static Value missing(Text name) {
    return (Value){.kind = VALUE_UNDEFINED, .text = name};
}

Value *find_member(Run *run, Value dict, Value key) {
    if (key.kind == VALUE_STRING) {
        run_spend(run, dict.count * (1 + key.text.length / 64));
        return dict_find(dict, key.text);
    }
    for (size_t i = 0; i < dict.count; i++)
        if (values_equal(run, dict_key(dict, i), key))
            return &dict.items[2 * i + 1];
    return NULL;
}

Value dict_from_pairs(Run *run, Value *items, size_t pair_count) {
    Value dict = value_items(VALUE_DICT, items, 0);
    for (size_t i = 0; i < pair_count; i++) {
        Value *place = find_member(run, dict, items[2 * i]);
        if (!place) {
            items[2 * dict.count] = items[2 * i];
            place = &items[2 * dict.count++ + 1];
        }
        *place = items[2 * i + 1];
    }
    return dict;
}

static Value loop_attribute(const Loop *loop, Text name) {
    int64_t index = (int64_t)loop->index, after = (int64_t)loop->list.count - index - 1;
    if (text_is(name, "index0") || text_is(name, "index"))
        return value_integer(index + text_is(name, "index"));
    if (text_is(name, "revindex0") || text_is(name, "revindex"))
        return value_integer(after + text_is(name, "revindex"));
    if (text_is(name, "depth0") || text_is(name, "depth"))
        return value_integer(text_is(name, "depth"));
    if (text_is(name, "first") || text_is(name, "last"))
        return value_bool(text_is(name, "first") ? !index : !after);
    if (text_is(name, "length"))
        return value_integer(index + after + 1);
    if (text_is(name, "previtem") && index)
        return loop->list.items[index - 1];
    return text_is(name, "nextitem") && after ? loop->list.items[index + 1] : missing(name);
}

/* In Python `schema.items` is the method, whatever members the schema has. */
static bool names_dict_method(Text name) {
    return text_is(name, "items") || text_is(name, "keys") || text_is(name, "values") ||
           text_is(name, "get");
}

Value get_attribute(Run *run, Value subject, Text name) {
    require_defined(run, subject);
    if (subject.kind == VALUE_LOOP)
        return loop_attribute(subject.loop, name);
    if (subject.kind == VALUE_DICT && names_dict_method(name))
        return (Value){.kind = VALUE_CALLABLE};
    Value dict = subject.kind == VALUE_NAMESPACE ? *subject.fields : subject;
    const Value *found =
        dict.kind == VALUE_DICT ? find_member(run, dict, value_string(name)) : NULL;
    return found ? *found : missing(name);
}

/* The offset of the character at `index`. */
static size_t character_offset(Text text, int64_t index) {
    size_t offset = 0;
    while (index--)
        text_next(text, &offset);
    return offset;
}

static int64_t sequence_length(Run *run, Value sequence) {
    if (sequence.kind != VALUE_STRING)
        return (int64_t)sequence.count;
    run_scan(run, sequence.text);
    return (int64_t)text_count_characters(sequence.text);
}

Value get_item(Run *run, Value subject, Value key) {
    require_defined(run, subject);
    const Value *found = subject.kind == VALUE_DICT ? find_member(run, subject, key) : NULL;
    if (found)
        return *found;
    if (key.kind == VALUE_STRING)
        return get_attribute(run, subject, key.text);
    if (!value_is_whole(key) || !(subject.kind == VALUE_STRING || value_is_array(subject)))
        return UNDEFINED;
    int64_t length = sequence_length(run, subject);
    int64_t index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length)
        return UNDEFINED;
    if (subject.kind != VALUE_STRING)
        return subject.items[index];
    size_t start = character_offset(subject.text, index), end = start;
    text_next(subject.text, &end);
    return value_string(text_slice(subject.text, start, end));
}

static int64_t clamp_bound(Value bound, int64_t fallback, int64_t length, bool backwards) {
    if (bound.kind == VALUE_NONE)
        return fallback;
    int64_t index = bound.integer + (bound.integer < 0 ? length : 0);
    return MAX(MIN(index, length - backwards), -(int64_t)backwards);
}

Value get_slice(Run *run, Value subject, const Value bounds[3]) {
    require_defined(run, subject);
    if (subject.kind != VALUE_STRING && !value_is_array(subject))
        run_fail(run, "%s can't be sliced", value_type_name(subject));
    for (int i = 0; i < 3; i++)
        if (bounds[i].kind != VALUE_NONE && !value_is_whole(bounds[i]))
            run_fail(run, "a slice can't be bounded by %s", value_type_name(bounds[i]));
    int64_t length = sequence_length(run, subject);
    int64_t step = bounds[2].kind == VALUE_NONE ? 1 : bounds[2].integer;
    if (!step)
        run_fail(run, "a slice's step is zero");
    step = MAX(MIN(step, length + 1), -length - 1);
    int64_t start = clamp_bound(bounds[0], step < 0 ? length - 1 : 0, length, step < 0);
    int64_t stop = clamp_bound(bounds[1], step < 0 ? -1 : length, length, step < 0);
    if (step == 1 && subject.kind == VALUE_STRING)
        return value_string(text_slice(subject.text, character_offset(subject.text, start),
                                       character_offset(subject.text, MAX(start, stop))));
    if (step == 1 && start < stop)
        return value_items(subject.kind, subject.items + start, (size_t)(stop - start));

    Value all = to_list(run, subject);
    ListBuilder list = {.run = run};
    TextBuilder text = {.run = run};
    for (int64_t i = start; step < 0 ? i > stop : i < stop; i += step)
        if (subject.kind == VALUE_STRING)
            builder_add(&text, all.items[i].text);
        else
            list_add(&list, all.items[i]);
    return subject.kind == VALUE_STRING ? value_string(builder_text(&text))
                                        : value_items(subject.kind, list.items, list.count);
}

Value to_list(Run *run, Value value) {
    if (value_is_array(value))
        return value_items(VALUE_LIST, value.items, value.count);
    ListBuilder list = {.run = run};
    if (value.kind == VALUE_DICT) {
        for (size_t i = 0; i < value.count; i++)
            list_add(&list, dict_key(value, i));
    } else if (value.kind == VALUE_STRING) {
        for (size_t start = 0, end = 0; start < value.text.length; start = end) {
            text_next(value.text, &end);
            list_add(&list, value_string(text_slice(value.text, start, end)));
        }
    } else if (value.kind != VALUE_UNDEFINED) {
        run_fail(run, "%s is not iterable", value_type_name(value));
    }
    return list_value(&list);
}

Value dict_pairs(Run *run, Value dict) {
    Value *pairs = run_take(run, dict.count, sizeof *pairs);
    for (size_t i = 0; i < dict.count; i++)
        pairs[i] = value_items(VALUE_TUPLE, &dict.items[2 * i], 2);
    return value_items(VALUE_LIST, pairs, dict.count);
}
