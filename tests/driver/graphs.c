/* Capture and replay. A graph is the list of its operations, in the order of the calls that made them. */
#include "driver.h"

static CUgraph graphs;
static _Thread_local CUstreamCaptureMode thread_mode;

CUresult capture_invalidate(CUgraph capture, CUresult error)
{
    if (capture->status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
        capture->status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return error;
}

CUresult captures_allow(void)
{
    for (CUgraph graph = graphs; graph && thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED; graph = graph->next) {
        bool forbids = pthread_equal(graph->thread, pthread_self())
                           ? graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                           : graph->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == graph->mode;
        if (graph->status != CU_STREAM_CAPTURE_STATUS_NONE && forbids)
            return capture_invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return CUDA_SUCCESS;
}

static void join(CUstream stream, CUgraph graph)
{
    if (graph->branch_count == MAX_BRANCHES)
        forbid("the stand-in captures at most %d streams", MAX_BRANCHES);
    stream->capture = graph;
    stream->clock = (struct clock){0};
    stream->branch = graph->branch_count++;
    (graph->branches[stream->branch] = stream_create(stream->context))->branch = stream->branch;
}

CUresult capture_add(CUstream stream, struct operation operation)
{
    CUgraph graph = stream->capture;
    NEED(graph->status == CU_STREAM_CAPTURE_STATUS_ACTIVE, STREAM_CAPTURE_INVALIDATED);
    operation.stream = graph->branches[stream->branch];
    struct operation *kept = operation_copy(operation);
    *(graph->first ? &graph->last->next : &graph->first) = kept;
    graph->last = kept;
    stream->clock.counts[stream->branch]++;
    if (operation.kind != OP_FOLLOW) /* OP_FOLLOW is an edge of the graph, not a node */
        graph->clock.counts[stream->branch] = stream->clock.counts[stream->branch];
    return CUDA_SUCCESS;
}

struct mark capture_end_of(CUstream stream)
{
    return (struct mark){stream->capture->branches[stream->branch], stream->clock.counts[stream->branch]};
}

CUresult capture_follow(CUstream stream, CUevent event)
{
    NEED(event->capture->status != CU_STREAM_CAPTURE_STATUS_NONE, INVALID_VALUE);
    if (stream == stream->context->legacy)
        return capture_invalidate(event->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture)
        join(stream, event->capture);
    if (stream->capture != event->capture)
        return capture_invalidate(stream->capture, capture_invalidate(event->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
    for (int branch = 0; branch < MAX_BRANCHES; branch++)
        if (stream->clock.counts[branch] < event->clock.counts[branch])
            stream->clock.counts[branch] = event->clock.counts[branch];
    return capture_add(stream, (struct operation){.kind = OP_FOLLOW, .mark = event->mark});
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode last = thread_mode;
    NEED(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    thread_mode = *mode;
    *mode = last;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    ENTER(false);
    TRY(stream_find(&hStream));
    NEED(hStream != hStream->context->legacy, STREAM_CAPTURE_UNSUPPORTED);
    NEED(!hStream->capture, ILLEGAL_STATE);
    CUgraph graph = zeroed(sizeof *graph);
    *graph = (struct CUgraph_st){graphs, graphs ? graphs->id + 1 : 1, CU_STREAM_CAPTURE_STATUS_ACTIVE, mode,
                                 .thread = pthread_self()};
    join(hStream, graphs = graph);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    ENTER(false);
    TRY(stream_find(&hStream));
    CUgraph graph = hStream->capture;
    NEED(graph, ILLEGAL_STATE);
    NEED(hStream->branch == 0, STREAM_CAPTURE_UNMATCHED);
    bool is_valid = graph->status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
    graph->status = CU_STREAM_CAPTURE_STATUS_NONE;
    for (CUstream stream = all_streams; stream; stream = stream->next)
        stream->capture = stream->capture == graph ? NULL : stream->capture;
    NEED(is_valid, STREAM_CAPTURE_INVALIDATED);
    for (int branch = 0; branch < graph->branch_count; branch++)
        NEED(hStream->clock.counts[branch] >= graph->clock.counts[branch], STREAM_CAPTURE_UNJOINED);
    *phGraph = graph;
    return CUDA_SUCCESS;
}

static CUgraphNode node_create(CUgraph graph, struct mark mark, CUevent event)
{
    CUgraphNode node = zeroed(sizeof *node);
    *node = (struct CUgraphNode_st){graph->nodes, graph, mark, .event = event};
    return graph->nodes = node;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **nodes, size_t *node_count)
{
    ENTER(false);
    TRY(stream_find(&stream));
    *status = stream->capture ? stream->capture->status : CU_STREAM_CAPTURE_STATUS_NONE;
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return CUDA_SUCCESS;
    if (id)
        *id = stream->capture->id;
    if (graph)
        *graph = stream->capture;
    if (nodes) {
        stream->dependency = node_create(stream->capture, capture_end_of(stream), NULL);
        *nodes = &stream->dependency;
        *node_count = 1;
    }
    return CUDA_SUCCESS;
}

/* ---- Changing a graph directly ---- */

CUresult cuGraphAddEventRecordNode(CUgraphNode *phGraphNode, CUgraph hGraph, const CUgraphNode *dependencies,
                                   size_t numDependencies, CUevent event)
{
    ENTER(false);
    NEED(hGraph && event_exists(event), INVALID_VALUE);
    NEED(!dependencies && !numDependencies, NOT_SUPPORTED);
    *phGraphNode = node_create(hGraph, (struct mark){0}, event);
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode *dependencies, size_t *count)
{
    ENTER(false);
    NEED(node->event && *count == 1, NOT_SUPPORTED);
    *dependencies = node->after;
    *count = node->after != NULL;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count)
{
    ENTER(false);
    NEED((*from)->graph == graph && (*to)->graph == graph, INVALID_VALUE);
    NEED(count == 1 && !(*from)->event && (*to)->event && !(*to)->after, NOT_SUPPORTED);
    (*to)->after = *from;
    return CUDA_SUCCESS;
}

CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count)
{
    ENTER(false);
    NEED(count == 1 && (*to)->graph == graph && (*to)->after == *from, INVALID_VALUE);
    (*to)->after = NULL;
    return CUDA_SUCCESS;
}

/* ---- Launching ---- */

/* A graph is also its own CUgraphExec, and is never freed. */
CUresult cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags)
{
    NEED(hGraph && !flags, INVALID_VALUE);
    *phGraphExec = (CUgraphExec)hGraph;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    return hGraph ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    return cuGraphDestroy((CUgraph)hGraphExec);
}

static CUevent checked(CUevent event)
{
    if (!event_exists(event) || event->capture)
        forbid("a graph is launched whose event has been destroyed, or captured");
    return event;
}

/* A point on a branch, in the launch that started when the branches had these counts. */
static struct mark in_launch(struct mark mark, const uint64_t *starts)
{
    return (struct mark){mark.stream, mark.count + starts[mark.stream->branch]};
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    CUgraph graph = (CUgraph)hGraphExec;
    uint64_t starts[MAX_BRANCHES];
    ENTER(false);
    TRY(stream_find(&hStream));
    NEED(!hStream->capture, STREAM_CAPTURE_UNSUPPORTED);
    TRY(stream_submit(hStream, (struct operation){.kind = OP_FOLLOW, .mark = end_of(graph->branches[0])}));
    for (int branch = 0; branch < graph->branch_count; branch++) {
        stream_follow(graph->branches[branch], end_of(hStream));
        starts[branch] = graph->branches[branch]->enqueued;
    }
    for (const struct operation *next = graph->first; next; next = next->next) {
        struct operation operation = *next;
        if (next->kind == OP_FOLLOW)
            operation.mark = in_launch(next->mark, starts);
        if (next->kind == OP_WAIT_EXTERNAL)
            operation = (struct operation){.kind = OP_FOLLOW, .mark = checked(next->event)->mark};
        processor_enqueue(next->stream, operation);
    }
    for (CUgraphNode node = graph->nodes; node; node = node->next) {
        if (node->event)
            checked(node->event)->mark = node->after ? in_launch(node->after->mark, starts) : (struct mark){0};
    }
    stream_follow(hStream, end_of(graph->branches[0]));
    return CUDA_SUCCESS;
}
