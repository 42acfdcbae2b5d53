"""The properties that `check` tries, each with the usual cause of a finding and its usual cure."""

from enum import StrEnum


class Property(StrEnum):
    cause: str
    cure: str

    def __new__(cls, name: str, cause: str = "", cure: str = "") -> "Property":
        member = str.__new__(cls, name)
        member._value_, member.cause, member.cure = name, cause, cure
        return member

    VALUES = (
        "values",
        "it computes something other than the reference does",
        "compare the two on this shape, term by term",
    )
    PRECISION = (
        "precision",
        "an operand or a sum goes through a narrower type",
        "keep the input's dtype throughout, and add up half types in float32",
    )
    ODD_SIZES = (
        "odd sizes",
        "a path for some sizes only, such as squares, ones or whole tiles",
        "handle the remainder, and never tell a layout from a shape",
    )
    LARGE_SIZES = (
        "large sizes",
        "a path for large sizes only, or an index that overflows",
        "check the limits of blocks and index types",
    )
    BATCHES = (
        "batch sizes",
        "a row's result depends on the size of the batch, or on its place in it",
        "look at the last block of rows, and at any path for one row",
    )
    SIGNS = (
        "signs and zeros",
        "it assumes a sign, or divides by a value that may be zero",
        "handle both signs, and zero",
    )
    MAGNITUDES = (
        "magnitudes",
        "a fixed epsilon or clamp, or a step that overflows or underflows",
        "scale any threshold with the data, and subtract the maximum before exp",
    )
    NEAR_A_WEIGHT = (
        "input near a weight",
        "large terms cancel, as in x² - 2xw + w² and in cdist's default mode",
        'subtract before squaring, or give cdist compute_mode="donot_use_mm_for_euclid_dist"',
    )
    NON_FINITE = (
        "NaN and inf",
        "a bad value is swallowed or spread",
        "drop nan_to_num, and mask with where, not by 0 *",
    )
    STRIDES = (
        "strides",
        "it takes its input or incoming gradient to be contiguous",
        "use reshape for view, and call .contiguous() before a kernel",
    )
    ONE_D = (
        "1-D input",
        "it counts axes from the front",
        "count them from the end, as in unsqueeze(-2) and dim=-1",
    )
    THREE_D = (
        "3-D input",
        "it counts axes from the front",
        "count them from the end, or flatten the leading ones and restore them",
    )
    MORE_D = (
        "4-D and 5-D input",
        "it counts axes from the front",
        "count them from the end, or flatten the leading ones and restore them",
    )
    EMPTY = ("empty batch", "a reshape with -1, or a reduction, meets no rows", "spell the sizes out")
    NO_BIAS = ("no bias", "it assumes a bias", "take a bias argument, and skip the bias if it is None")
    BIAS = ("bias", "it has no bias parameter", "add one, or give a reference that has none")
    REFUSALS = (
        "refusals",
        "broadcasting or a cast hides a caller's mistake",
        "check the input's width and dtype",
    )
    REPEATS = (
        "repeated calls",
        "it keeps something from a call on the module",
        "keep what backward needs with ctx.save_for_backward, and statistics in buffers",
    )
    UPDATES = (
        "weight updates",
        "it keeps a copy of its weights",
        "derive such a copy in each call: no version counter sees every write",
    )
    GRADIENT_FLOW = (
        "gradient flow",
        "its backward assumes that every operand trains",
        "decide each gradient by ctx.needs_input_grad, and checkpoint with use_reentrant=False",
    )
    MODES = (
        "train and eval",
        "a path for eval or no_grad differs from the usual one",
        "make train() and eval() undo each other, and safe to call twice",
    )
    UNINITIALISED = (
        "uninitialised",
        "a tensor from torch.empty or torch.Tensor(...) is never filled",
        "fill it in the constructor, as nn.Linear's reset_parameters() does",
    )
    UNREGISTERED = (
        "unregistered",
        "a cast after nn.Parameter(...), a plain tensor with requires_grad, or a module in a plain list: "
        "it never trains or saves",
        "make nn.Parameter the last step, and use nn.ModuleList or nn.ParameterList",
    )
    CAST = (
        "cast",
        "a tensor is kept as a plain attribute, or has a fixed dtype",
        "keep it with register_buffer",
    )
    STATE_DICT = (
        "state_dict",
        "something that the output depends on is not saved",
        "keep it with register_buffer, and derive nothing from the weights that outlives a load",
    )
    DIFFERENCES = (
        "finite differences",
        "its backward is not the derivative of its forward",
        "correct the backward formula",
    )
    SECOND_DERIVATIVES = (
        "second derivatives",
        "its backward uses a detached copy, or a step that autograd cannot follow",
        "save the inputs themselves with ctx.save_for_backward, or mark it once_differentiable",
    )
    AUTOCAST = (
        "autocast",
        "it mixes the autocast dtype with float32, most often in a custom backward",
        "decorate the Function with torch.amp.custom_fwd and custom_bwd",
    )
    IN_PLACE = (
        "in-place on the output",
        "a custom Function returns a view, or needs its output later",
        "reshape outside the Function, or return a clone",
    )
    FUNC = (
        "torch.func",
        "a custom Function has no vmap rule, or the layer reads values or changes state",
        "give the Function a setup_context and generate_vmap_rule = True",
    )
    COMPILE = (
        "torch.compile",
        "a custom op's fake kernel is missing or wrong, or tracing takes another path",
        "register a fake kernel for every rank, and test it with torch.library.opcheck",
    )
    BACKWARD = ("backward", "it is made for inference", "train with its floating-point form")
    WIDTHS = ("widths", "it works on whole blocks", "pad to a whole block, or handle the remainder")
    SURVIVAL = ("survival", "native code crashes or hangs", "run the trial in a debugger")


# Where an exception has another usual cause and cure than a wrong value has.
WHEN_RAISING = {
    Property.VALUES: ("it needs another input, device or dtype", "give --input-shape, --device or --dtype"),
    Property.ODD_SIZES: (
        "it works on some sizes only",
        "handle the remainder, or refuse the size in the constructor",
    ),
    Property.SECOND_DERIVATIVES: (
        "a step of its backward has no derivative",
        "write that step with plain torch operators, if you need gradient penalties or Hessians",
    ),
    Property.STATE_DICT: (
        "what it saves does not fit a new layer",
        "give each buffer its full shape in the constructor",
    ),
}
