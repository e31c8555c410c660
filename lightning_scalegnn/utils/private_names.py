"""The private and patched names of other packages that this one relies on. Importing this checks that all exist."""

import pkgutil
from importlib.metadata import PackageNotFoundError, version
from typing import NoReturn

_OF_LIGHTNING = {
    "core.saving": "_load_state",
    "loops": "_Loop.restarting _FitLoop._should_accumulate _FitLoop.on_advance_end _TrainingEpochLoop.on_advance_end "
    "_TrainingEpochLoop._broadcast_sigterm_tensor _TrainingEpochLoop._get_monitor_value "
    "_TrainingEpochLoop._should_check_val_fx",
    "loops.evaluation_loop": "_select_data_fetcher _set_sampler_epoch",
    "loops.fetchers": "_PrefetchDataFetcher",
    "loops.fit_loop": "_select_data_fetcher _set_sampler_epoch",
    "loops.prediction_loop": "_select_data_fetcher",
    "strategies.launchers": "_SubprocessScriptLauncher._call_children_scripts "
    "_MultiProcessingLauncher._recover_results_in_main_process _MultiProcessingLauncher.get_extra_results "
    "_MultiProcessingLauncher.update_main_process_results",
    "strategies.launchers.multiprocessing": "_GlobalStateSnapshot _WorkerOutput",
    "trainer.connectors.accelerator_connector": "_IS_INTERACTIVE "
    "_AcceleratorConnector._choose_and_init_cluster_environment",
    "trainer.connectors.checkpoint_connector": "_CheckpointConnector._restore_modules_and_callbacks",
    "trainer.connectors.data_connector": "_get_distributed_sampler _set_sampler_epoch",
    "trainer.connectors.signal_connector": "_SignalConnector._sigterm_notifier_fn "
    "_SignalConnector._slurm_sigusr_handler_fn",
    "trainer.trainer": "Trainer._results Trainer._run_stage Trainer._teardown _verify_strategy_supports_compile",
}
_OF_FABRIC = {
    "connector": "_IS_INTERACTIVE _Connector._choose_and_init_cluster_environment",
    "fabric": "Fabric._get_distributed_sampler Fabric._move_model_to_device Fabric._validate_launched "
    "Fabric._wrap_with_setup",
    "plugins.environments": "MPIEnvironment.detect SLURMEnvironment.detect",
    "strategies.launchers": "_MultiProcessingLauncher _SubprocessScriptLauncher._call_children_scripts",
    "strategies.launchers.multiprocessing": "_disable_module_memory_sharing",
    "strategies.strategy": "_BackwardSyncControl Strategy._convert_stateful_objects_in_state",
    "utilities.data": "_auto_add_worker_init_fn _set_sampler_epoch",
    "wrappers": "_FabricDataLoader _FabricModule _set_sampler_epoch",
}
NAMES = {
    "torch": "_has_compatible_shallow_copy_type Tensor._backward_hooks Tensor._base Tensor._make_wrapper_subclass "
    "Tensor._is_zerotensor Tensor._post_accumulate_grad_hooks Tensor._use_count Tensor._version UntypedStorage._cdata",
    "torch._C": "DisableTorchFunctionSubclass _DisableAutocast _autograd._top_saved_tensors_default_hooks "
    "_autograd._get_creation_meta _swap_tensor_impl _functorch.is_functorch_wrapped_tensor _has_storage "
    "_disabled_torch_function_impl _functorch.maybe_current_level _is_any_autocast_enabled _is_fwd_grad_enabled "
    "_FunctionBase.apply _is_tracing _storage_Use_Count _VariableFunctions ScriptFunction ScriptMethod "
    "_is_torch_function_mode_enabled _len_torch_function_stack _dispatch_has_kernel parse_schema ScriptObject "
    "_current_graph_task_id _will_engine_execute_node",
    "torch.jit._state": "_get_python_class",
    "torch._dynamo": "config.recompile_limit maybe_mark_dynamic",
    "torch._dynamo.eval_frame": "OptimizeContext _TorchDynamoContext _stance always_optimize_code_objects.values "
    "innermost_backend skip_code",
    "torch.utils._device": "DeviceContext",
    "torch.overrides": "_get_current_function_mode_stack _pop_mode_temporarily",
    "torch.amp": "GradScaler._unscale_grads_",
    "torch._ops": "OpOverload",
    "torch.autograd": "_enable_record_function _profiler_enabled",
    "torch._functorch.eager_transforms": "_wrap_for_grad _wrap_functional_tensor",
    "torch._functorch.vmap": "_add_batch_dim",
    "torch.autograd.graph": "_get_grad_fn_or_grad_acc",
    "torch.autograd.function": "_SingleLevelFunction.apply",
    "torch.nn._reduction": "get_enum legacy_get_string",
    "torch.nn.modules.module": "_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks "
    "_global_forward_pre_hooks",
    "torch.nn.modules._functions": "BackwardHookFunction",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes return_and_correct_aliasing",
    "torch.utils._pytree": "tree_flatten tree_leaves tree_map tree_map_only tree_unflatten",
    "torch_geometric.nn": "GroupAddRev._fn_apply HGTConv._cat HGTConv._construct_src_node_feat "
    "MessagePassing._check_input MessagePassing._collect",
    "torchmetrics.metric": "gather_all_tensors",
}
for _package in ("lightning.fabric", "lightning_fabric"):
    NAMES |= {f"{_package}.{module}": names for module, names in _OF_FABRIC.items()}
for _package in ("lightning.pytorch", "pytorch_lightning"):
    NAMES |= {f"{_package}.{module}": names for module, names in _OF_LIGHTNING.items()}


def unsupported(package: str, fault: str) -> NoReturn:
    try:
        installed = f"{package} {version(package)}"
    except PackageNotFoundError:
        installed = package
    raise ImportError(
        f"lightning-scalegnn does not work with {installed}: {fault}. Install it again with `pip install .`, which "
        "picks versions that it was tested with."
    )


def require_all() -> None:
    for module, names in NAMES.items():
        for name in names.split():
            try:
                pkgutil.resolve_name(f"{module}:{name}")
            except (ImportError, AttributeError):
                unsupported(module.partition(".")[0], f"it lacks `{module}.{name}`")


require_all()
