/* `coppice profile`: asks a server's services for their spans, and makes a trace and a summary. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../cli/command.h"
#include "../cli/server_name.h"
#include "../cli/terminal.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/profile.h"
#include "base/random.h"
#include "service/service.h"

enum { POLL_US = 10000, LAST_SPAN_MS = 30000, MAX_SECONDS = 3600 };

typedef struct {
    Role role;
    int pid;            /* in its own namespace, so two may be equal */
    char title[128];    /* for a person, and in JSON without escaping */
    ProfileSpan *spans; /* by start, with the outer of two first */
    size_t count;
} Track;

typedef struct {
    uint64_t request;
    char *ids;
} Label;

typedef struct {
    const char *url, *run_dir, *output;
    const char *role, *model; /* NULL for all */
    ProfileDepth depth;
    double seconds;
    const volatile sig_atomic_t *stop; /* ends it early */

    Track *processes; /* in the order that a request visits their roles */
    size_t count;
    Label *labels; /* by request */
    size_t label_count;
    double start_ms;
} Capture;

/* Recording */

static int by_start(const void *left, const void *right) {
    const ProfileSpan *a = left, *b = right;
    if (a->start_ms != b->start_ms)
        return a->start_ms < b->start_ms ? -1 : 1;
    return (a->end_ms < b->end_ms) - (a->end_ms > b->end_ms);
}

static int by_role(const void *left, const void *right) {
    const Track *a = left, *b = right;
    return a->role != b->role ? (int)a->role - (int)b->role : a->pid - b->pid;
}

static int by_request(const void *left, const void *right) {
    const Label *a = left, *b = right;
    return (a->request > b->request) - (a->request < b->request);
}

/* Leaves only spans among the process's records. */
static void take_labels(Capture *capture, Track *process) {
    const ProfileSpan *end = process->spans + process->count;
    process->count = 0;
    for (const ProfileSpan *record = process->spans; record < end; record++) {
        if (strncmp(record->name, PROFILE_LABEL, sizeof record->name) != 0) {
            process->spans[process->count++] = *record;
            continue;
        }
        const char *ids = (const char *)(record + 1);
        size_t room = (size_t)((const char *)end - ids), length = strnlen(ids, room);
        if (length == room)
            return;
        capture->labels = xrealloc(capture->labels, (capture->label_count + 1) * sizeof(Label));
        capture->labels[capture->label_count++] = (Label){record->request, xstrdup(ids)};
        record += length / sizeof *record + 1;
    }
}

static void entitle(Track *process, ProfileSpan *head) {
    head->detail[sizeof head->detail - 1] = '\0';
    for (char *c = head->detail; *c; c++)
        *c = isalnum((unsigned char)*c) || strchr("/.-:", *c) ? *c : '_';
    snprintf(process->title, sizeof process->title, "%s%s%s (pid %d)", role_name(process->role),
             *head->detail ? " of " : "", head->detail, process->pid);
}

static void add_process(Capture *capture, int fd) {
    ProfileSpan head;
    struct stat status;
    if (read(fd, &head, sizeof head) != sizeof head || fstat(fd, &status) != 0)
        return;
    Track process = {.pid = (int)head.request, .spans = xmalloc(status.st_size)};
    head.name[sizeof head.name - 1] = '\0';
    role_parse(head.name, strlen(head.name), &process.role, &(Error){0});
    entitle(&process, &head);
    ssize_t bytes = read(fd, process.spans, status.st_size);
    process.count = (size_t)MAX(bytes, 0) / sizeof head;
    bool is_full = process.count == PROFILE_MAX_SPANS;
    take_labels(capture, &process);
    for (ProfileSpan *span = process.spans; span < process.spans + process.count; span++)
        span->name[sizeof span->name - 1] = span->detail[sizeof span->detail - 1] = '\0';
    qsort(process.spans, process.count, sizeof head, by_start);
    if (is_full)
        log_warning(
            "the trace of %s ends early, at %d spans; try fewer --seconds, or --kernels off",
            head.name, PROFILE_MAX_SPANS);
    capture->processes = xrealloc(capture->processes, (capture->count + 1) * sizeof process);
    capture->processes[capture->count++] = process;
}

/* Also removes the files of a recording whose command was killed. */
static void gather(Capture *capture, uint64_t id) {
    FilePath ours = file_path("%s/" PROFILE_SPANS_FILE, capture->run_dir, id);
    double deadline_ms = clock_ms() + LAST_SPAN_MS;
    AUTO(buffer_free) Buffer paths = file_glob(capture->run_dir, PROFILE_SPANS_GLOB);
    FOR_EACH_NAME(path, &paths) {
        bool is_ours = strncmp(path, ours.text, strlen(ours.text)) == 0;
        AUTO(file_close) int fd = is_ours ? open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW) : -1;
        if (fd >= 0) {
            /* A prefill chunk that began in time may take seconds to end. */
            while (flock(fd, LOCK_SH | LOCK_NB) != 0 && clock_ms() < deadline_ms)
                usleep(POLL_US);
            add_process(capture, fd);
        }
        unlink(path);
    }
    if (capture->count)
        qsort(capture->processes, capture->count, sizeof(Track), by_role);
    if (capture->label_count)
        qsort(capture->labels, capture->label_count, sizeof(Label), by_request);
}

static void record(Capture *capture, ProfileSwitch *control) {
    uint64_t id = random_entropy() | 1;
    control->until_ms = 0;
    snprintf(control->role, sizeof control->role, "%s", capture->role ?: "");
    snprintf(control->model, sizeof control->model, "%s", capture->model ?: "");
    control->depth = capture->depth;
    control->recording = id;
    capture->start_ms = clock_ms();
    double until_ms = capture->start_ms + capture->seconds * 1e3;
    control->until_ms = (uint64_t)until_ms;
    log_info("recording for %g s", capture->seconds);
    while (!*capture->stop && clock_ms() < until_ms)
        usleep(POLL_US);
    control->until_ms = 0;
    gather(capture, id);
}

static bool capture_take(Capture *capture, Error *error) {
    int fd;
    ProfileSwitch *control = profile_map_switch(capture->run_dir, &fd, error);
    if (!control)
        return false;
    bool ok = flock(fd, LOCK_EX | LOCK_NB) == 0 ||
              error_set(error, "another `coppice profile` is recording this server");
    if (ok)
        record(capture, control);
    munmap(control, sizeof *control);
    close(fd);
    return ok && (capture->count ||
                  error_set(error, "no %s did anything in that time; is one running in %s?",
                            capture->role ?: "service", capture->run_dir));
}

/* The trace, in Chrome's JSON format, which Perfetto opens. A process is a track of slices. A flow
 * of arrows joins the slices of one request, in the order of time. The names and details of spans
 * are the services' own words, and need no escaping. Nor do request ids. */

typedef struct {
    uint64_t request;
    const ProfileSpan *span;
    size_t track;
} FlowStep;

static double microseconds(const Capture *capture, double ms) {
    return (ms - capture->start_ms) * 1e3;
}

/* Tracks count from 1 in place of pids, which containers repeat. */
static void write_track(const Capture *capture, size_t track, FILE *out) {
    const Track *process = &capture->processes[track - 1];
    const char *role = role_name(process->role);
    fprintf(out,
            "%s{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%zu,"
            "\"args\":{\"name\":\"%s\"}},\n"
            "{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%zu,\"tid\":%zu,"
            "\"args\":{\"name\":\"%s\"}}",
            track > 1 ? ",\n" : "", track, process->title, track, track, role);
    for (const ProfileSpan *span = process->spans; span < process->spans + process->count; span++) {
        fprintf(out,
                ",\n{\"ph\":\"X\",\"name\":\"%s\",\"pid\":%zu,\"tid\":%zu,\"ts\":%.3f,\"dur\":%.3f,"
                "\"args\":{\"detail\":\"%s\"",
                span->name, track, track, microseconds(capture, span->start_ms),
                (span->end_ms - span->start_ms) * 1e3, span->detail);
        if (span->request)
            fprintf(out, ",\"request\":\"%016" PRIx64 "\"", span->request);
        const Label *label = capture->label_count
                                 ? bsearch(&(Label){.request = span->request}, capture->labels,
                                           capture->label_count, sizeof *label, by_request)
                                 : NULL;
        if (label)
            fprintf(out, ",\"request_id\":\"%s\"", label->ids);
        fputs("}}", out);
    }
}

static int by_request_and_time(const void *left, const void *right) {
    const FlowStep *a = left, *b = right;
    if (a->request != b->request)
        return a->request < b->request ? -1 : 1;
    return (a->span->start_ms > b->span->start_ms) - (a->span->start_ms < b->span->start_ms);
}

/* Each lease has a number of its own. Its flow starts at the message that led to it. */
static FlowStep *find_steps(const Capture *capture, size_t *count) {
    Buffer steps = {0};
    for (size_t track = 1; track <= capture->count; track++) {
        const Track *process = &capture->processes[track - 1];
        const ProfileSpan *handled = NULL;
        for (const ProfileSpan *span = process->spans; span < process->spans + process->count;
             span++) {
            if (strcmp(span->detail, SPAN_HANDLED) == 0)
                handled = span;
            if (span->request)
                buffer_add(&steps, &(FlowStep){span->request, span, track}, sizeof(FlowStep));
            if (!strcmp(span->name, "acquire") && !strcmp(span->detail, SPAN_SENT) && handled &&
                handled->end_ms >= span->end_ms && handled->request != span->request)
                buffer_add(&steps, &(FlowStep){span->request, handled, track}, sizeof(FlowStep));
        }
    }
    *count = steps.length / sizeof(FlowStep);
    if (*count)
        qsort(steps.data, *count, sizeof(FlowStep), by_request_and_time);
    return (FlowStep *)steps.data;
}

static void write_flows(const Capture *capture, FILE *out) {
    size_t count, flow = 0;
    AUTO_FREE FlowStep *steps = find_steps(capture, &count);
    for (size_t i = 0; i < count; i++) {
        const FlowStep *step = &steps[i];
        bool is_first = i == 0 || step[-1].request != step->request;
        bool is_last = i + 1 == count || step[1].request != step->request;
        flow += is_first;
        if (!(is_first && is_last))
            fprintf(out,
                    ",\n{\"ph\":\"%s\",\"cat\":\"request\",\"name\":\"request\",\"id\":%zu,"
                    "\"pid\":%zu,\"tid\":%zu,\"ts\":%.3f%s}",
                    is_first  ? "s"
                    : is_last ? "f"
                              : "t",
                    flow, step->track, step->track, microseconds(capture, step->span->start_ms),
                    is_last ? ",\"bp\":\"e\"" : "");
    }
}

static void perfetto_write(const Capture *capture, FILE *out) {
    fputs("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n", out);
    for (size_t track = 1; track <= capture->count; track++)
        write_track(capture, track, out);
    write_flows(capture, out);
    fputs("\n]}\n", out);
}

/* The summary: a process's spans as a tree, in which those of one name and parent are added up */

enum { MAX_TOTALS = 256, NAME_WIDTH = 26 };

typedef struct {
    const char *name;
    int parent, count;
    double ms;
} SpanTotal;

typedef struct {
    SpanTotal totals[MAX_TOTALS]; /* the first stands for the process */
    int count;
} SpanTree;

static int add_span(SpanTree *tree, int parent, const ProfileSpan *span) {
    int i = 1;
    while (i < tree->count &&
           (tree->totals[i].parent != parent || strcmp(tree->totals[i].name, span->name) != 0))
        i++;
    if (i == MAX_TOTALS)
        return parent;
    if (i == tree->count)
        tree->totals[tree->count++] = (SpanTotal){.name = span->name, .parent = parent};
    tree->totals[i].count++;
    tree->totals[i].ms += span->end_ms - span->start_ms;
    return i;
}

static void sum_spans(const Track *process, SpanTree *tree) {
    struct OpenSpan {
        double end_ms;
        int total;
    } open[PROFILE_MAX_NESTING];
    int nesting = 0;
    for (const ProfileSpan *span = process->spans; span < process->spans + process->count; span++) {
        if (strcmp(span->detail, SPAN_SENT) == 0)
            continue;
        while (nesting && open[nesting - 1].end_ms < span->end_ms)
            nesting--;
        int total = add_span(tree, nesting ? open[nesting - 1].total : 0, span);
        if (nesting < PROFILE_MAX_NESTING)
            open[nesting++] = (struct OpenSpan){span->end_ms, total};
    }
}

/* The longest first. A total that has been printed loses its count. */
static void print_children(SpanTree *tree, int parent, int indent, FILE *out) {
    for (;;) {
        SpanTotal *longest = NULL;
        for (SpanTotal *total = tree->totals + 1; total < tree->totals + tree->count; total++)
            if (total->parent == parent && total->count && (!longest || total->ms > longest->ms))
                longest = total;
        if (!longest)
            return;
        fprintf(out, "%*s%-*s %8d %11.2f %10.3f\n", indent, "", NAME_WIDTH - indent, longest->name,
                longest->count, longest->ms, longest->ms / longest->count);
        longest->count = 0;
        print_children(tree, (int)(longest - tree->totals), indent + 2, out);
    }
}

static void summary_print(const Capture *capture, FILE *out) {
    fprintf(out, "%-*s %8s %11s %10s\n", NAME_WIDTH, "", "count", "total, ms", "mean, ms");
    for (size_t i = 0; i < capture->count; i++) {
        const Track *process = &capture->processes[i];
        SpanTree tree = {.count = 1};
        sum_spans(process, &tree);
        fprintf(out, "%s\n", process->title);
        print_children(&tree, 0, 2, out);
    }
}

/* The command */

static bool parse(Capture *capture, int count, char **arguments, Error *error) {
    const char *kernels = "on";
    const Flag flags[] = {
        {"--seconds", "N", "how long to record; Ctrl-C ends it sooner (default: 10)",
         .number = &capture->seconds},
        {"--service", "ROLE", "gateway, tokenizer, cache, prefill or decode (default: all)",
         .text = &capture->role},
        {"--model", "NAME", "of several, the one whose services to record (default: all)",
         .text = &capture->model},
        {"--kernels", "on|off", "time each kernel, which slows a GPU (default: on)",
         .text = &kernels},
        {"--output", "FILE", "the trace (default: coppice-trace.json)", .text = &capture->output},
        SERVER_NAME_FLAGS(&capture->url, &capture->run_dir),
        {0},
    };
    Syntax syntax = {"coppice profile [options]", .flags = flags};
    if (!command_parse(&syntax, count, arguments, error))
        return false;
    if (capture->role && !role_parse(capture->role, strlen(capture->role), &(Role){0}, error))
        return false;
    if (capture->seconds <= 0 || capture->seconds > MAX_SECONDS)
        return error_set(error, "--seconds: expected more than 0, and at most %d", MAX_SECONDS);
    capture->depth = strcmp(kernels, "off") == 0 ? PROFILE_PHASES : PROFILE_KERNELS;
    return capture->depth == PROFILE_PHASES || strcmp(kernels, "on") == 0 ||
           error_set(error, "--kernels '%s': expected on|off", kernels);
}

static bool fail_to_write(const char *path, Error *error) {
    return error_set(error, "can't write %s: %s", path, strerror(errno));
}

/* The file is opened first, so that a bad path wastes no recording. An earlier trace stays until
 * there is a new one, and /dev/stdout works. */
static bool record_into(Capture *capture, const char *path, Error *error) {
    bool existed = file_exists(path);
    FILE *out = fopen(path, "ae");
    if (!out)
        return fail_to_write(path, error);
    bool ok = capture_take(capture, error);
    if (ok) {
        ok = ftruncate(fileno(out), 0) == 0 || errno == EINVAL;
        perfetto_write(capture, out);
        ok = (ok && fflush(out) == 0 && !ferror(out)) || fail_to_write(path, error);
    }
    fclose(out);
    if (ok) {
        summary_print(capture, stderr);
        fprintf(stderr, "\nOpen %s at https://ui.perfetto.dev\n", path);
    } else if (!existed) {
        unlink(path);
    }
    return ok;
}

static bool check_model(const Capture *capture, Error *error) {
    int count;
    AUTO_FREE Holder *holders = locks_list_all(capture->run_dir, &count);
    AUTO(buffer_free) Buffer names = {0};
    for (int i = 0; capture->model && i < count; i++) {
        const Record *record = &holders[i].record;
        if (strncasecmp(record->model, capture->model, sizeof record->model - 1) == 0)
            return true;
        if (holders[i].role == ROLE_TOKENIZER && *record->model)
            buffer_printf(&names, "%s%.*s", names.length ? ", " : "", (int)sizeof record->model,
                          record->model);
    }
    return !names.length || error_set(error, "no model is named '%.100s'; the server has %s",
                                      capture->model, names.data);
}

Status profile_command(int count, char **arguments, Error *error) {
    Capture capture = {.output = "coppice-trace.json", .seconds = 10};
    if (!parse(&capture, count, arguments, error))
        return STATUS_USAGE;
    AUTO_FREE char *run_dir = server_find_run_dir(capture.url, capture.run_dir, error);
    capture.run_dir = run_dir;
    capture.stop = terminal_catch_interrupt();
    bool ok =
        run_dir && check_model(&capture, error) && record_into(&capture, capture.output, error);
    for (size_t i = 0; i < capture.count; i++)
        free(capture.processes[i].spans);
    free(capture.processes);
    for (size_t i = 0; i < capture.label_count; i++)
        free(capture.labels[i].ids);
    free(capture.labels);
    return ok ? STATUS_OK : STATUS_FAILED;
}
