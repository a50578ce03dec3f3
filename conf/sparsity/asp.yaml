# Two of each four consecutive input channels, as NVIDIA's ASP prunes.
pattern: m4n2_1d
