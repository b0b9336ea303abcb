#include "control.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../cli/command.h"
#include "../cli/server_name.h"
#include "base/memory.h"
#include "service/local.h"
#include "service/models.h"

enum { ORDER_WAIT_MS = 1000 };

static const char socket_name[] = "serve.sock", success[] = "ok";

/* Orders */

static bool parse_count(const char *word, Order *order, Error *error) {
    size_t length = strcspn(word, "=");
    Role role;
    if (!word[length])
        return error_set(error, "'%s': expected ROLE=COUNT, such as decode=2", word);
    if (!role_parse(word, length, &role, error))
        return false;
    if (!role_is_worker(role))
        return error_set(error, "only prefill and decode can be scaled; a server has one %s",
                         role_name(role));
    char *end;
    long count = strtol(word + length + 1, &end, 10);
    if (*end || count < 1 || count > MAX_WORKERS)
        return error_set(error, "'%s': expected a count from 1 to %d", word, MAX_WORKERS);
    order->workers[role] = (int)count;
    return true;
}

static bool parse_role(const char *word, Order *order, Error *error) {
    Role role;
    if (!role_parse(word, strlen(word), &role, error))
        return false;
    order->restarts[role] = true;
    return true;
}

/* "scale prefill=1 decode=3", or "restart decode cache", and perhaps a tab and a model. */
static bool order_parse(const char *line, Order *order, Error *error) {
    *order = (Order){0};
    if (strlen(line) >= MAX_LINE_BYTES)
        return error_set(error, "too many arguments");
    AUTO_FREE char *words = xstrdup(line);
    char *rest = strchr(words, '\t');
    if (rest) {
        snprintf(order->model, sizeof order->model, "%s", rest + 1);
        *rest = '\0';
    }
    const char *verb = strtok_r(words, " ", &rest) ?: "", *word = strtok_r(NULL, " ", &rest);
    bool scales = strcmp(verb, "scale") == 0;
    if (!scales && strcmp(verb, "restart") != 0)
        return error_set(error, "this server knows no order '%s'", verb);
    if (!word)
        return error_set(error, scales ? "give the counts, such as prefill=1 decode=3"
                                       : "give the role to restart, such as decode");
    for (; word; word = strtok_r(NULL, " ", &rest))
        if (!(scales ? parse_count : parse_role)(word, order, error))
            return false;
    return true;
}

static bool send_line(int connection, const char *text) {
    AUTO_FREE char *line = xasprintf("%s\n", text);
    return send(connection, line, strlen(line), MSG_NOSIGNAL) == (ssize_t)strlen(line);
}

/* A line is sent with one call, and so arrives whole. */
static bool receive_line(int connection, int wait_ms, char line[MAX_LINE_BYTES + 1]) {
    bool is_ready = poll(&(struct pollfd){connection, POLLIN, 0}, 1, wait_ms) > 0;
    ssize_t bytes = is_ready ? recv(connection, line, MAX_LINE_BYTES + 1, 0) : 0;
    char *end = memchr(line, '\n', (size_t)MAX(bytes, 0));
    if (end)
        *end = '\0';
    return end;
}

/* The server's end */

int control_listen(const char *run_dir, Error *error) {
    return local_listen(run_dir, socket_name, error);
}

/* Whoever can reach a chosen run folder is not for that the server's owner. */
static bool is_owner(int client, Error *error) {
    struct ucred peer;
    return (getsockopt(client, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
            (peer.uid == geteuid() || peer.uid == 0)) ||
           error_set(error, "the server is another user's");
}

int control_accept(int listener, Order *order) {
    for (int client; (client = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        char line[MAX_LINE_BYTES + 1];
        Error error = {"no order came"};
        if (is_owner(client, &error) && receive_line(client, ORDER_WAIT_MS, line) &&
            order_parse(line, order, &error)) {
            log_info("asked to %.*s%s%s", (int)strcspn(line, "\t"), line,
                     *order->model ? " for " : "", order->model);
            return client;
        }
        control_answer(client, error.text);
    }
    return -1;
}

void control_answer(int client, const char *failure) {
    send_line(client, failure ?: success);
    close(client);
}

bool control_has_left(int client) {
    return poll(&(struct pollfd){client, POLLRDHUP, 0}, 1, 0) > 0;
}

/* `coppice scale` and `coppice restart` */

/* Waits for the answer. */
static bool send_order(const char *run_dir, const char *line, Error *error) {
    AUTO(file_close) int connection = local_connect(run_dir, socket_name);
    if (connection < 0)
        return error_set(error,
                         "no `coppice serve` runs the services in %s; start and stop them as they "
                         "were started, such as with `docker compose up --scale decode=3` or "
                         "`docker compose restart`",
                         run_dir);
    char answer[MAX_LINE_BYTES + 1];
    if (!send_line(connection, line) || !receive_line(connection, -1, answer))
        return error_set(error, "the server stopped before it was done");
    return strcmp(answer, success) == 0 || error_set(error, "%s", answer);
}

static Status give_order(const char *verb, const char *usage, int count, char **arguments,
                         Error *error) {
    AUTO(buffer_free) Buffer line = {0};
    buffer_add_text(&line, verb);
    const char *url = NULL, *wanted = NULL, *model = NULL;
    const Flag flags[] = {
        {"--model", "NAME", "of several, the one that is meant (default: all)", .text = &model},
        SERVER_NAME_FLAGS(&url, &wanted),
        {0},
    };
    if (!command_parse(&(Syntax){usage, flags, .operands = &line}, count, arguments, error))
        return STATUS_USAGE;
    if (model && !*model)
        return usage_error(error, "--model: expected NAME");
    if (model)
        buffer_printf(&line, "\t%s", model);
    if (!order_parse(line.data, &(Order){0}, error))
        return STATUS_USAGE;
    AUTO_FREE char *run_dir = server_find_run_dir(url, wanted, error);
    return run_dir && send_order(run_dir, line.data, error) ? STATUS_OK : STATUS_FAILED;
}

Status scale_command(int count, char **arguments, Error *error) {
    return give_order("scale", "coppice scale [prefill=N] [decode=N] [options]", count, arguments,
                      error);
}

Status restart_command(int count, char **arguments, Error *error) {
    return give_order("restart",
                      "coppice restart gateway|tokenizer|cache|prefill|decode... [options]", count,
                      arguments, error);
}

/* `coppice health`: a container's health check. It reads only the run folder's locks. */

static const char *problem_of(const Holder *holder) {
    return holder->presence == PRESENCE_SILENT      ? "is paused or stuck"
           : holder->record.phase == PHASE_STARTING ? "is starting, or waits for another service"
           : holder->record.phase == PHASE_LEAVING  ? "is stopping"
                                                    : NULL;
}

/* Replicas share the run folder, so one in this container answers for itself. From outside, any
 * one will do. */
static bool check_role(const Holder *holders, int count, Role role, Error *error) {
    uint64_t here = locks_container();
    bool is_here = false;
    for (int i = 0; i < count; i++)
        is_here |= holders[i].role == role && holders[i].record.container == here;
    const char *problem = "is not running";
    for (int i = 0; i < count && problem; i++)
        if (holders[i].role == role && (!is_here || holders[i].record.container == here))
            problem = problem_of(&holders[i]);
    return !problem || error_set(error, "the %s service %s", role_name(role), problem);
}

/* An encoder has no decode worker, and an unloaded model needs only its tokenizer. */
static bool needs_role(const Holder *holders, int count, Role role) {
    bool needs = true;
    for (const Holder *holder = holders; holder < holders + count; holder++) {
        const Record *record = &holder->record;
        needs &= !(role == ROLE_DECODE && record->task != TASK_GENERATE);
        needs &= !(role >= ROLE_CACHE && holder->presence == PRESENCE_LIVE && record->is_unloaded &&
                   record->ready_peers);
    }
    return needs;
}

static bool check_folder(const char *run_dir, Role first, Role last, Error *error) {
    int count;
    AUTO_FREE Holder *holders = locks_list(run_dir, &count);
    bool ok = count >= 0 || error_set(error, "can't read the run folder %s", run_dir);
    for (Role role = first; role <= last && ok; role++)
        ok = !needs_role(holders, count, role) || check_role(holders, count, role, error);
    for (int i = 0; i < count && !ok; i++)
        if (*holders[i].record.model)
            return error_wrap(error, "%.*s", (int)sizeof holders[i].record.model,
                              holders[i].record.model);
    return ok;
}

/* A model's folder with nobody in it is an earlier server's. */
static bool check_server(const char *run_dir, Role first, Role last, Error *error) {
    bool has_several = false;
    for (int i = 0; i < MAX_MODELS; i++) {
        FilePath folder = model_run_dir(run_dir, i);
        int count;
        free(locks_list(folder.text, &count));
        has_several |= count > 0;
        if (count > 0 && !check_folder(folder.text, MAX(first, ROLE_TOKENIZER), last, error))
            return false;
    }
    return check_folder(run_dir, first, has_several ? ROLE_GATEWAY : last, error);
}

Status health_command(int count, char **arguments, Error *error) {
    const char *url = NULL, *wanted = NULL, *name = NULL;
    const Flag flags[] = {SERVER_NAME_FLAGS(&url, &wanted), {0}};
    if (!command_parse(&(Syntax){"coppice health [ROLE] [options]", flags, .operand = &name}, count,
                       arguments, error))
        return STATUS_USAGE;
    Role first = _Role_MIN, last = _Role_MAX;
    if (name && !role_parse(name, strlen(name), &first, error))
        return STATUS_USAGE;
    if (name)
        last = first;
    AUTO_FREE char *run_dir = server_find_run_dir(url, wanted, error);
    if (!run_dir)
        return STATUS_FAILED;
    bool ok = check_server(run_dir, first, last, error);
    if (ok)
        puts("ok");
    return ok ? STATUS_OK : STATUS_FAILED;
}
