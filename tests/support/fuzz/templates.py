"""The lines that programs are made of. A letter in braces stands for any variable of that kind.

H: [nodes, features] floats. A: any floats. B: floats of A's shape. R: a mask of A's rows. I: indices of A's rows.
G: a tensor that needs a gradient. E: edges. W and T: their weights and features. K: any mask. J: any integers.
V: any tensor. v: one that the program made. U: features of the second node type. k: a small number.
M: a layer that takes its message as a function. m: a message, made of `MESSAGES`.
"""


def _split(text):
    return text.strip().replace("\n", " | ").split(" | ")


EXPRESSIONS = _split("""
lin({H}) | lin({H}) | lin({H}).relu() | F.linear({H}, p) | {H} @ p | {H} + b | ln({H}) | bn({H}) | {H}.relu()
F.elu({H}) | {H}.log_softmax(1) | {H} + {H2} | gcn({H}, {E}) | gcn({H}, {E}, {W}) | sage({H}, {E}) | gc({H}, {E}, {W})
gat({H}, {E}) | gate({H}, {E}, {T}) | tr({H}, {E}, {T}) | gine({H}, {E}, {T}) | lg({H}, {E})
{A} * 2 | {A} + {B} | {A} * {B} | {A}.tanh() | {A}.sigmoid() | {A}.abs() + 0.5 | {A}.clone() | {V}.clone() | {V}.clone()
{A}.detach() | {A}.detach().clone() | {V}.contiguous() | {A}.double().float() | {A}.float() | {A}.double() | +{A}
{A}.to(torch.float32, copy=True) | F.dropout({A}, 0.0) | F.dropout({A}, 0.5, False) | {A}.detach().requires_grad_()
{A}[{R}] | {A}[{R}] | {A}[{I}] | {A}[{I}] | {A}.index_select(0, {I}) | {V}[:{k}] | {V}[{k}:] | {V}[::2] | {V}[{k}]
{V}[-1] | {V}[:, {k}] | {V}[:, :{k}] | {V}[..., {k}:] | {V}[{k}:{k2}] | {A}[[1, 0]] | {V}[:n] | {V}[:] | {V}.t()
{V}.view(-1) | {V}.reshape(-1) | {V}.flatten() | {V}.unsqueeze(0) | {V}.unsqueeze(-1) | {V}.squeeze() | {V}.view_as({V})
{V}.chunk(2)[1] | {V}.chunk(2, -1)[0] | {V}.unbind(0)[1] | {V}.diagonal() | {A}.reshape(f, -1) | {A}.reshape(n, -1)
{A}.view(-1, 1).expand(-1, f) | gate({H}, e, w.view(-1, 1).expand(-1, f))
{A}.sum(0) | {A}.mean(0, keepdim=True) | {A}.sum(-1) | {A}.mean() | {A}.amax(0)
{A}.var(0) | {A}.softmax(0) | {A}.logsumexp(0) | {A}.cumsum(0) | {A}.flip(0) | {A}.roll(1, 0)
{A}.square().sum(-1, keepdim=True) | {A} + {A2} | {A} * {A2} | {A} @ {A2} | {A}.t() @ {B} | {A} @ {B}.t()
torch.cat([{A}, {B}]) | torch.cat([{A}, {B}], -1) | torch.stack([{A}, {B}]).mean(0)
torch.cat([{A}[{R}], {A}[~{R}]]) | torch.where({A} > 0.123, {A}, {B}) | {A} > 0.123 | {A}.sum(-1) > 0.123 | ~{K}
{K}.nonzero().view(-1) | {J} % 2 == 0 | {J} % 3 | arange(n) | arange(n) % 3 == 0 | tensor([1, 0]) | arange(n).flip(0)
{E}.flip(0) | {E}.clone() | {E}[0] | {E}[1] | {E}[:, {W} > 0.5] | torch.cat([{E}, {E}.flip(0)], 1)
utils.add_self_loops({E}, num_nodes=n)[0] | utils.remove_self_loops({E})[0] | tensor({E}.tolist()) | {W} * 2
{H}[{E}[0]] | ({H}[{E}[0]] * {H}[{E}[1]]).sum(-1).sigmoid() | utils.scatter({T}, {E}[1], 0, n)
utils.scatter({T}, {E}[0], 0, n, 'mean') | utils.scatter({H}, y, 0, n, 'sum') | utils.softmax({W}, {E}[1], num_nodes=n)
utils.degree({E}[0], n) | {H}.index_add(0, {E}[1], {T}) | gnn.global_mean_pool({H}, y % 2)[y % 2]
torch.zeros_like({A}) | {A}.new_zeros(n, f) | {A}.new_ones(f) | ones(n, f) | q * 1 | q[{E}[0]] | b.expand(n, f)
emb(y) | emb({E}[1]) | emb.weight | emb.weight * 1 | emb.weight.detach() | emb(arange(n)) | emb.weight[y]
emb.weight[{k}] | emb.weight.data | emb.weight.grad * 1 | {A}.data
F.cross_entropy({H}[m], y[m]) | F.cross_entropy({H}, y, reduction='none') | F.mse_loss({A}, {B})
checkpoint(lambda t: lin(t).relu(), {H}, use_reentrant=False) | checkpoint(lin, {G}, use_reentrant=True)
checkpoint(lambda t: {H}.detach() @ t, p, use_reentrant=False) | Reverse.apply({H}) | Scale.apply({H}, b)
torch.autograd.grad({G}.square().sum(), {G2}, retain_graph=True)[0] | {G}.grad * 1 | lin.weight.grad * 1
torch.autograd.grad({G}.tanh().sum(), {G2}, create_graph=True)[0] | inferred(gat, {H}, {E}) | inferred(gcn, {H}, {E})
top({H}, {E}) | {H}[{E}[1]] | wide(torch.cat([{H}[{E}[0]], {T}, {H2}[{E}[1]]], 1)) | {H}[{E}[0]] * {T}
utils.scatter({T} * {H}[{E}[0]], {E}[1], 0, n, 'max') | utils.softmax({T} + {H}[{E}[0]], {E}[1], num_nodes=n)
swish({A}) | blend({A}) | affine({H}, p, b) | summed([{H}, {H2}], {E}) | first({A}) | scripted({H}) | traced({H})
gated({H}, {H2}) | lin({H})[:{k}] | sage(lin({H}), {E}).relu()[:{k}] | gcn({H}, {E}).tanh()[:{k2}]
torch.stack([{A}, {B}]).flatten(0, 1) | {A}.view(2, -1, f) | {A}.view(-1, n, f) | torch.cat([{H}, {H2}])[arange(2 * n)]
zeros(n, f) | zeros(n, f).index_add_(0, {E}[1], {T}) | {J}.view(-1, 1).repeat(1, f) | {H}.gather(0, {J})
zeros(n, f).scatter_reduce(0, {E}[1, :, None].repeat(1, f), {T}, 'mean', include_self=False)
""")
EXPRESSIONS += ["{M}({H}, {E}, {T}, lambda i, j, t, index: {m})"] * 12

# Of an edge's target `i`, source `j` and features `t`. Each `@` is another message. Some look across edges, or store.
MESSAGES = _split("""
lin(@) | lin(@).relu_() | wide(torch.cat([@, @, @], -1)) | wide(torch.cat([j, t, i], 1)) | ln(@) | @.tanh() | @.relu()
(@ + @) | (@ * @) | (@ - b) | (@ / 2) | (@).matmul(p) | @.detach() | @.softmax(-1) | (@ * @.sum(-1, keepdim=True))
torch.where(@ > 0.123, @, @) | (@.unsqueeze(1) * @.unsqueeze(2)).mean(1) | (@ * @[:, :1]) | @.view(-1, 1, f).flatten(1)
(@ * utils.softmax(@.mean(-1), index, num_nodes=n).view(-1, 1)) | utils.softmax(@, index, num_nodes=n)
@.mul(2).add_(1) | utils.scatter(@, index, 0, n, 'mean')[index] | bn(@) | (@ - @.mean(0)) | @.softmax(0)
keep(@) | keep(@) | swish(@) | look_at(@) | look_at(@) | look_at(@ * 2).add_(1)
""")

STATEMENTS = _split("""
{A}.mul_(2) | {A}.add_(1) | {A}.relu_() | {A}.relu_() | {A} += {B} | {A} *= {B}.detach().clone() | {H} += b
{H} += {H2} | {A}.copy_({B}) | {A}.zero_() | {A}.clamp_(min=0.123) | F.elu({H}, inplace=True)
{A}.masked_fill_({A} > 0.123, 0.5) | {A}[{R}] = 0.5 | {A}[{R}] = {B}[{R}] | {A}[{R}] += 1 | {A}[{I}] = 0.25
{A}[{k}] = 3.0 | {A}[{k}] += 1 | {A}[:{k}] *= 2 | {A}[{k}:].add_(1) | {A}[:, {k}] = 1.5 | {A}[:, :{k}] *= 2
{A}[0] = {B}[1] | {H}[{k}].zero_() | {H}[{k}][1] = 5.0 | {A}.data.mul_(2) | {A}.detach().add_(1)
torch.mul({B}, 2, out={A}) | {H}.index_add_(0, {E}[1], {T}) | {K}[{k}] = True | {K}.logical_not_() | {K}[:{k}] = False
{E}[0] = {E}[1] | {E}[:, 0] = 1 | {E}[1, {k}] = 0 | {E}.clamp_(max={k}) | {J}.clamp_(max={k}) | {J}[{k}] = 0
{W}.mul_(2) | {W}[{k}] = 3.0 | {W}[{W} > 0.5] = 0.25 | {T}.mul_(2) | {A}.requires_grad_() | x.requires_grad_()
w.requires_grad_() | {G}.retain_grad() | {G}.register_hook(lambda g: g * 2) | {A}.detach_() | {A}.unsqueeze_(0)
{A}.t_() | {G}.square().sum().backward(retain_graph=True) | net.zero_grad() | bn.eval()
{G}.register_post_accumulate_grad_hook(halve) | lin.weight.register_post_accumulate_grad_hook(halve)
emb.weight.register_post_accumulate_grad_hook(halve) | emb.weight.register_hook(lambda g: g + 1)
b.register_hook(lambda g: g.tanh()) | {A}.data = {B}.detach() * 2 | {E}.data = {E}.flip(0) | {E}.data[0, 0] = 1
old = {A}.data; {A}.data = old + 1; {A}.data = old | emb.weight.data = emb.weight.data * 0.5
emb.weight.data[{k}] = 0.5 | nn.init.zeros_(emb.weight[{k}]) | with torch.no_grad(): emb.weight.mul_(0.5)
with torch.no_grad(): emb.weight[y] += 1 | with torch.no_grad(): lin.weight.mul_(0.5); b.add_(1)
with torch.no_grad(): gcn.lin.weight.mul_(0.5); gcn.bias.add_(1); ln.weight.add_(1)
{A}.data = {B}.detach() | {A}.data = ones({A}.shape, dtype={A}.dtype)
doubled({A}) | del {v} | del {v} | del {v} | globals().update(fresh())
look_at({A}) | look_at({A}) | look_at({T}) | finish_step() | finish_step(); finish_step() | del {v}; finish_step()
{H}.scatter_add_(0, {J}, {T}) | {H}.index_put_(({E}[0],), {T}, accumulate=True)
""")

# With a second node type: `u` has its features, and `g` the edges from it to the first.
TYPED = _split("""
lin({U}) | {U} * 2 | {U}.relu() | sage(({U}, {H}), g) | gat(({U}, {H}), g) | gc(({H}, {U}), g.flip(0)) | {U}[g[0]]
tr(({U}, {H}), g, {U}[g[0]]) | utils.scatter({U}[g[0]], g[1], 0, n) | torch.cat([{U}, {H}]) | {U} @ {H}.t()
utils.scatter({H}[g[1]], g[0], 0, len(u), 'mean') | {H}.new_ones(len(u), f) | {U} + {H}.mean(0) | emb(g[1])
""")

# These match torch only in distribution, so their reference is one rank that defers nothing.
RANDOM = _split("""
F.dropout({A}, 0.5) | F.dropout({H}, 0.3) | F.dropout(lin({H}).relu(), 0.5) | F.dropout({A}, 0.5, inplace=True)
torch.rand_like({A}) | {A} + torch.randn_like({A}) | torch.bernoulli({A}.detach().sigmoid()) | {A}.detach().normal_()
utils.dropout_edge({E}, 0.3)[0] | noisy({H}, {E}) | checkpoint(F.dropout, {G}, use_reentrant=False)
""")
