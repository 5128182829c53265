/* Capture and replay. A graph is the list of its operations, in the order of the calls that made them. */
#include "driver.h"

/* The stand-in lets only one graph retain it, and only once. */
struct CUuserObject_st {
    CUuserObject next;
    unsigned references;
    CUhostFn destroy;
    void *argument;
};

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
    *graph = (struct CUgraph_st){graphs, graphs ? graphs->id + 1 : 1, CU_STREAM_CAPTURE_STATUS_ACTIVE,
                                 mode,   .thread = pthread_self(),    .handles = 1};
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

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **nodes, size_t *node_count)
{
    ENTER(false);
    TRY(stream_find(&stream));
    NEED(!nodes && !node_count, NOT_SUPPORTED);
    *status = stream->capture ? stream->capture->status : CU_STREAM_CAPTURE_STATUS_NONE;
    if (stream->capture && id)
        *id = stream->capture->id;
    if (graph && *status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
        *graph = stream->capture;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject *object_out, void *ptr, CUhostFn destroy, unsigned int initialRefcount,
                            unsigned int flags)
{
    ENTER(false);
    NEED(initialRefcount && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, INVALID_VALUE);
    *object_out = zeroed(sizeof **object_out);
    **object_out = (struct CUuserObject_st){NULL, initialRefcount, destroy, ptr};
    return CUDA_SUCCESS;
}

static void object_release(CUuserObject object, unsigned count)
{
    if ((object->references -= count))
        return;
    object->destroy(object->argument);
    free(object);
}

void objects_release(CUuserObject objects)
{
    for (CUuserObject next; objects; objects = next) {
        next = objects->next;
        object_release(objects, 1);
    }
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned int count)
{
    ENTER(false);
    NEED(object && count && count <= object->references, INVALID_VALUE);
    object_release(object, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned int count, unsigned int flags)
{
    ENTER(false);
    NEED(graph && object && count == 1 && flags <= CU_GRAPH_USER_OBJECT_MOVE, INVALID_VALUE);
    object->references += !flags;
    object->next = graph->objects;
    graph->objects = object;
    return CUDA_SUCCESS;
}

/* A graph is also its own CUgraphExec. Events may still point to a destroyed one, so only its operations are freed. */
CUresult cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags)
{
    ENTER(false);
    NEED(hGraph && hGraph->handles && !flags, INVALID_VALUE);
    hGraph->handles++;
    *phGraphExec = (CUgraphExec)hGraph;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    ENTER(false);
    NEED(hGraph && hGraph->handles, INVALID_VALUE);
    if (--hGraph->handles)
        return CUDA_SUCCESS;
    for (struct operation *operation; (operation = hGraph->first); free(operation))
        hGraph->first = operation->next;
    if (hGraph->objects) /* behind its pending launches, which all end on this branch */
        processor_enqueue(hGraph->branches[0], (struct operation){.kind = OP_RELEASE, .objects = hGraph->objects});
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    return cuGraphDestroy((CUgraph)hGraphExec);
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    CUgraph graph = (CUgraph)hGraphExec;
    uint64_t starts[MAX_BRANCHES];
    ENTER(false);
    TRY(stream_find(&hStream));
    NEED(graph->handles, INVALID_VALUE);
    NEED(!hStream->capture, STREAM_CAPTURE_UNSUPPORTED);
    TRY(stream_submit(hStream, (struct operation){.kind = OP_FOLLOW, .mark = end_of(graph->branches[0])}));
    for (int branch = 0; branch < graph->branch_count; branch++) {
        stream_follow(graph->branches[branch], end_of(hStream));
        starts[branch] = graph->branches[branch]->enqueued;
    }
    for (const struct operation *next = graph->first; next; next = next->next) {
        struct operation operation = *next;
        if (next->kind == OP_FOLLOW)
            operation.mark.count += starts[next->mark.stream->branch];
        CUevent event = next->event;
        if (event && (!event_exists(event) || event->capture))
            forbid("a graph is launched whose event has been destroyed, or captured");
        if (event)
            operation = (struct operation){.kind = OP_FOLLOW};
        if (event && next->kind == OP_WAIT_EXTERNAL)
            operation.mark = event->mark;
        processor_enqueue(next->stream, operation);
        if (event && next->kind == OP_RECORD_EXTERNAL)
            event->mark = end_of(next->stream);
    }
    stream_follow(hStream, end_of(graph->branches[0]));
    return CUDA_SUCCESS;
}
