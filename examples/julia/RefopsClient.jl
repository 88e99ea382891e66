"Computes the outputs of cases that `refops --export` wrote, with Julia's standard library alone."
module RefopsClient

using TOML

const DTYPES = Dict(
    "float16" => Float16, "float32" => Float32, "float64" => Float64,
    "complex64" => ComplexF32, "complex128" => ComplexF64, "int32" => Int32, "bool" => Bool,
)

# Files are row-major and Julia is column-major, so the axes are reversed on the way in and out.
flip(x) = ndims(x) < 2 ? x : permutedims(x, ndims(x):-1:1)

function load(folder, entry)
    x = Array{DTYPES[entry["dtype"]]}(undef, reverse(Int.(entry["shape"]))...)
    return flip(read!(joinpath(folder, entry["file"]), x))
end

function store(folder, entry, x)
    collect(size(x)) == entry["shape"] || error("shape $(size(x)), where $(entry["shape"]) is due")
    eltype(x) == DTYPES[entry["dtype"]] || error("$(eltype(x)), where $(entry["dtype"]) is due")
    write(joinpath(folder, entry["file"]), x isa Number ? x : Array(flip(x)))
end

function store_all(folder, entries, found)
    arrays = found isa Tuple || found isa Vector{<:AbstractArray} ? found : (found,)
    length(arrays) >= length(entries) || error("$(length(arrays)) arrays, where $(length(entries)) are due")
    foreach((entry, x) -> store(folder, entry, x), entries, arrays)
end

"""
    compute(kernels, cases, outputs)

`kernels[op](inputs...; params...)` returns the value and a pullback from a cotangent to a tuple of gradients.
An op with several outputs returns a tuple of values, and its pullback takes a cotangent for each floating one.
"""
function compute(kernels, cases, outputs)
    manifest = TOML.parsefile(joinpath(cases, "cases.toml"))
    manifest["version"] == 1 || error("this client reads version 1, not $(manifest["version"])")
    mkpath(outputs)
    for case in manifest["case"]
        failure = joinpath(outputs, case["id"] * ".error")
        stale = [joinpath(outputs, entry["file"]) for entry in [case["values"]; case["gradients"]]]
        foreach(file -> rm(file; force=true), [failure; stale])
        try
            params = (Symbol(name) => value for (name, value) in case["params"])
            value, pullback = kernels[case["op"]]((load(cases, x) for x in case["inputs"])...; params...)
            store_all(outputs, case["values"], value)
            isempty(case["gradients"]) && continue
            store_all(outputs, case["gradients"], pullback((load(cases, g) for g in case["cotangents"])...))
        catch problem
            write(failure, sprint(showerror, problem))
        end
    end
end

end
