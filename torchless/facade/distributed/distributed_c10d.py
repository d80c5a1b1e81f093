"""Groups, stores, collectives and messages, where PyTorch keeps them."""

from torch.distributed._collectives import (
    ReduceOp,
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
)
from torch.distributed._errors import DistBackendError, DistError, DistNetworkError, DistStoreError
from torch.distributed._groups import (
    Backend,
    GroupMember,
    ProcessGroup,
    _get_default_group,
    _get_default_store,
    _resolve_process_group,
    destroy_process_group,
    get_backend,
    get_backend_config,
    get_default_backend_for_device,
    get_global_rank,
    get_group_rank,
    get_node_local_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_available,
    is_backend_available,
    is_gloo_available,
    is_initialized,
    is_mpi_available,
    is_nccl_available,
    is_torchelastic_launched,
    is_ucc_available,
    is_xccl_available,
    new_group,
    new_subgroups,
    new_subgroups_by_enumeration,
)
from torch.distributed._messages import (
    P2POp,
    batch_isend_irecv,
    irecv,
    isend,
    recv,
    recv_object_list,
    send,
    send_object_list,
)
from torch.distributed._objects import all_gather_object, broadcast_object_list, gather_object, scatter_object_list
from torch.distributed._stores import FileStore, HashStore, PrefixStore, Store, TCPStore
from torch.distributed._work import Work
from torch.distributed.constants import default_pg_timeout
