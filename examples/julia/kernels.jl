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

sound = Dict("relu" => relu, "hypot" => safe_hypot)
faulty = Dict("relu" => relu_dropping_nan, "hypot" => plain_hypot)
RefopsClient.compute("faulty" in ARGS[3:end] ? faulty : sound, ARGS[1], ARGS[2])
