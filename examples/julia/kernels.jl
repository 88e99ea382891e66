# julia kernels.jl CASES OUTPUTS [faulty]

include("RefopsClient.jl")

relu(x) = max.(x, zero(eltype(x))), g -> (g .* (x .> 0),)

# A comparison with NaN is false, so NaN becomes 0.
relu_dropping_nan(x) = ifelse.(x .> 0, x, zero(eltype(x))), g -> (g .* (x .> 0),)

function safe_hypot(x, y)
    h = hypot.(x, y)
    share(v) = ifelse.(h .== 0, zero(eltype(h)), v ./ h)
    return h, g -> (g .* share(x), g .* share(y))
end

# 0 / 0 at the origin.
function plain_hypot(x, y)
    h = hypot.(x, y)
    return h, g -> (g .* (x ./ h), g .* (y ./ h))
end

# Two outputs, so the pullback takes two cotangents.
function add_rms_norm(x, residual, weight; eps, params...)
    total, w = Float64.(x) .+ residual, weight'
    row_mean(v) = sum(v; dims=2) ./ size(v, 2)
    scale = 1 ./ sqrt.(row_mean(total .^ 2) .+ eps)
    unit, T = total .* scale, eltype(x)
    function pullback(g, g_total)
        through = g_total .+ scale .* (g .* w .- unit .* row_mean(g .* w .* unit))
        return T.(through), T.(through), T.(vec(sum(g .* unit; dims=1)))
    end
    return (T.(unit .* w), T.(total)), pullback
end

sound = Dict("relu" => relu, "hypot" => safe_hypot, "add_rms_norm" => add_rms_norm)
faulty = Dict("relu" => relu_dropping_nan, "hypot" => plain_hypot, "add_rms_norm" => add_rms_norm)
RefopsClient.compute("faulty" in ARGS[3:end] ? faulty : sound, ARGS[1], ARGS[2])
