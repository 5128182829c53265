/* The reductions that the engine cannot do: those between two groups, and those whose operands are too large for it.
 * A binomial tree combines a group's inputs in rank order at its rank 0, and another spreads the result. */
#include "collective.h"

enum { MAX_STEPS = 2 * 20 + 4 }; /* for TUTTI_MAX_RANKS */

struct step {
    enum verb {
        SEND,    /* the value */
        TRADE,   /* sends the value, and then takes the other in its place */
        REPLACE, /* receives the value */
        HOLD,    /* receives the other; so do the next two */
        APPEND,  /* value = value OP other */
        PREPEND, /* value = other OP value */
    } verb;
    int peer;
};

struct tree {
    struct request request;
    struct reducer reducer; /* both are held */
    struct data input, output;
    size_t bytes, offset;
    bool takes_other; /* for the output, and not the value */
    int tag;
    char *value, *other;

    int step_count, next;
    struct step steps[MAX_STEPS];
    tutti_request *pending; /* of the step before the next */
    tutti_envelope envelope;
};

static tutti_status step_start(struct tree *tree, struct step step)
{
    tutti_comm *engine = tree->request.engine;
    if (step.verb == SEND || step.verb == TRADE)
        return tutti_send(engine, tree->value, tree->bytes, TUTTI_UINT8, step.peer, tree->tag, &tree->pending);
    return tutti_recv(engine, step.verb == REPLACE ? tree->value : tree->other, tree->bytes, TUTTI_UINT8, step.peer,
                      tree->tag, &tree->envelope, &tree->pending);
}

static void step_finish(struct tree *tree, struct step step)
{
    char *value = tree->value, *other = tree->other;
    size_t count = tree->bytes / tree->reducer.operand_bytes;
    if (step.verb == PREPEND)
        reduce_streams(other, value, count, &tree->reducer);
    if (step.verb == APPEND)
        reduce_streams(value, other, count, &tree->reducer);
    if (step.verb == APPEND || step.verb == TRADE) {
        tree->value = other;
        tree->other = value;
    }
}

static tutti_status tree_step(void *context)
{
    struct tree *tree = context;
    for (;;) {
        tutti_status status = tutti_test(tree->pending);
        if (status != TUTTI_OK || tree->envelope.bytes != tree->bytes)
            return status;
        if (tree->next)
            step_finish(tree, tree->steps[tree->next - 1]);
        if (tree->next == tree->step_count || (status = step_start(tree, tree->steps[tree->next++])) != TUTTI_OK)
            return status;
    }
}

static int tree_start(struct request *request)
{
    struct tree *tree = (struct tree *)request;
    tree->next = 0;
    tree->pending = NULL;
    tree->envelope.bytes = tree->bytes;
    if (!tree->reducer.op)
        return MPI_SUCCESS;
    data_pack(&tree->input, 0, tree->value, tree->input.bytes);
    return engine_result(tutti_task_start(tree_step, tree, &request->parts->pending));
}

static int tree_finish(struct request *request)
{
    struct tree *tree = (struct tree *)request;
    if (tree->envelope.bytes != tree->bytes)
        return fail(MPI_ERR_NOT_SAME, "another rank's count comes to %zu bytes, but this rank's to %zu",
                    tree->envelope.bytes, tree->bytes);
    if (tree->output.bytes)
        data_unpack(&tree->output, 0, (tree->takes_other ? tree->other : tree->value) + tree->offset,
                    tree->output.bytes);
    return MPI_SUCCESS;
}

static void tree_destroy(struct request *request)
{
    struct tree *tree = (struct tree *)request;
    object_release(tree->reducer.op);
    object_release(tree->reducer.type);
    free(tree->value);
    free(tree->other);
}

static void add(struct tree *tree, enum verb verb, int peer)
{
    tree->steps[tree->step_count++] = (struct step){verb, peer};
}

/* In both trees, a rank's parent is the rank without its lowest bit. */
static void plan_rise(struct tree *tree, const struct comm *comm)
{
    int rank = comm->rank, own = comm->first_own + rank;
    for (int bit = 1; !(rank & bit) && rank + bit < comm->group->size; bit *= 2)
        add(tree, APPEND, own + bit);
    if (rank)
        add(tree, SEND, own - (rank & -rank));
}

static void plan_descent(struct tree *tree, const struct comm *comm)
{
    int rank = comm->rank, own = comm->first_own + rank;
    if (rank)
        add(tree, REPLACE, own - (rank & -rank));
    for (int bit = (rank ? rank & -rank : TUTTI_MAX_RANKS) / 2; bit; bit /= 2)
        if (rank + bit < comm->group->size)
            add(tree, SEND, own + bit);
}

static void plan(struct tree *tree, const struct call *call)
{
    const struct comm *comm = call->comm;
    int rank = comm->rank;
    if (call->kind == SCAN || call->kind == EXSCAN) {
        if (rank > 0)
            add(tree, PREPEND, rank - 1);
        if (rank + 1 < comm->group->size)
            add(tree, SEND, rank + 1);
        tree->takes_other = call->kind == EXSCAN;
    } else if (call->kind == REDUCE) {
        if (call->root != MPI_ROOT)
            plan_rise(tree, comm);
        if (call->root != MPI_ROOT && rank == 0 && (comm->is_inter || call->root != 0))
            add(tree, SEND, comm->first_peer + call->root);
        if (call->root == MPI_ROOT || (!comm->is_inter && rank == call->root && rank != 0))
            add(tree, REPLACE, comm->first_peer);
    } else {
        plan_rise(tree, comm);
        /* The two leaders trade results. The second takes in the first's before it sends its own. */
        if (comm->is_inter && rank == 0) {
            add(tree, comm->first_own ? HOLD : SEND, comm->first_peer);
            add(tree, comm->first_own ? TRADE : REPLACE, comm->first_peer);
        }
        plan_descent(tree, comm);
    }
}

int tree_create(const struct call *call, struct request **request)
{
    static const struct request_class class = {.start = tree_start, .finish = tree_finish, .destroy = tree_destroy};
    struct tree *tree = request_create(&class, sizeof *tree, call->comm, 1);
    *request = &tree->request;
    /* Later steps start in no fixed order, so trees that run at the same time need tags of their own. */
    tree->tag = TAG_TREE + (int)(call->comm->trees++ % TAG_RANGE);
    if (!call->reducer.op) /* a rank beside the root */
        return MPI_SUCCESS;
    tree->reducer = call->reducer;
    object_hold(tree->reducer.op);
    object_hold(tree->reducer.type);
    TRY(reduction_describe(call, &tree->input, &tree->output, &tree->offset));
    tree->bytes = MAX(tree->input.bytes, tree->output.bytes);
    TRY(buffer_allocate(tree->bytes, &tree->value));
    TRY(buffer_allocate(tree->bytes, &tree->other));
    plan(tree, call);
    return MPI_SUCCESS;
}
