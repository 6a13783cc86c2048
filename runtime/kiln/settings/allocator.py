"""The syntax of --allocator. PyTorch judges the values, in a trial on the GPU."""

from kiln.settings.value_types import matching

# Those of torch 2.14. A later torch's can be given in PYTORCH_ALLOC_CONF.
_NAMES = (
    r"backend|expandable_segments|garbage_collection_threshold|graph_capture_record_stream_reuse"
    r"|(large_segment_size|max_non_split_rounding|max_split_size)_mb|per_process_memory_fraction|pinned_\w+"
    r"|release_lock_on_(cuda|hip)malloc|roundup_power2_divisions|throw_on_cudamalloc_oom"
)
_OPTION = rf"({_NAMES}) *: *([\w.]+|\[[^\]]+\])"

ALLOCATOR = matching(
    "OPTIONS",
    "default, or options of torch's allocator, such as expandable_segments:True,max_split_size_mb:128",
    rf"default|{_OPTION}( *, *{_OPTION})*",
)
