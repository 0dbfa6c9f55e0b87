"""The tests that torch 2.5 cannot run, by reason. docs/operators/pytorch.md tells users."""

SKIPPED = {
    "its compiler cannot trace this as one graph": [
        "test_a_decode_step_compiles_whole",
        "test_kvcache_compiles_whole_and_reads_nothing_on_the_host",
        "test_a_patched_model_compiles_whole",
        "test_compiled_layers_keep_their_own_kernels",
        "test_the_calls_compile_whole_and_export",
        "test_compile_runs_a_whole_network_on_scans_of_any_size[True-True]",
        "test_func_grad_compiles_and_reaches_into_exported_programs",
        "test_layers_that_lie_apart_share_one_graph",
    ],
    "its strict torch.export cannot trace this": [
        "test_a_model_exports_for_any_number_of_rows_and_still_shares_its_maps",
        "test_a_patched_detector_exports_with_our_ops",
        "test_a_patched_language_model_exports_for_any_length",
        "test_an_exported_step_keeps_its_scales",
        "test_an_exported_write_refuses_a_tensor_that_needs_a_gradient",
        "test_sparse_tensors_enter_and_leave_a_saved_program",
        "test_a_program_traced_on_one_kind_of_map_refuses_another",
        "[under_export-",
        "jvp_of_export",
    ],
    "its Dynamo ONNX exporter does not say that it is running": [
        "test_a_direct_call_runs_in_onnxruntime_at_any_size",
        "test_level_tables_stay_inputs_of_the_onnx_graph",
    ],
    "its compiled autograd fails inside Dynamo on this graph": [
        "test_compiled_autograd_matches_autograd[conv with a residual]",
    ],
    "diffusers does not import on it": ["[Denoiser]"],
    "its vmap rules for custom ops fail inside torch.func.grad": [
        "test_vmap_gives_each_samples_gradient_inside_and_outside_grad",
    ],
}
