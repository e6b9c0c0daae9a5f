use super::table::{Binding, Names, Symbol, Table};
use super::*;
use crate::format::entries::Function;

fn shown(function: Option<Function>) -> Option<(u64, u64, String)> {
    function.map(|found| {
        (found.start, found.start + found.size, String::from_utf8(found.name.into()).unwrap())
    })
}

fn named(start: u64, end: u64, name: &str) -> Option<(u64, u64, String)> {
    Some((start, end, name.into()))
}

#[test]
fn an_address_has_its_innermost_function_or_none() {
    let listed = [
        (100, 100, "outer", Binding::Global),
        (120, 10, "inner", Binding::Local),
        (300, 10, "__libc_read", Binding::Global),
        (300, 10, "read", Binding::Global),
        (300, 10, "weak_but_longer", Binding::Weak),
    ];
    let mut names = Vec::new();
    let found = listed.map(|(start, size, name, binding)| {
        let symbol = Symbol { start, size, name: names.len() as u32 };
        names.extend(name.bytes().chain([0]));
        (symbol, binding)
    });
    let table = Table::new(found.into(), Names::InMemory(names));
    let expected = [
        (99, None),
        (119, named(100, 120, "outer")),
        (120, named(120, 130, "inner")),
        (130, named(130, 200, "outer")),
        (200, None),
        (309, named(300, 310, "read")),
        (310, None),
    ];
    for (address, function) in expected {
        assert_eq!(shown(table.function_at(address, &Vec::new())), function, "{address}");
    }
}

#[test]
fn kernel_functions_end_with_their_text() {
    let kallsyms = b"1000 T _stext\n1000 T first\n1040 t __pfx_last\n1050 t last\n1100 T _etext\n1800 D data\n\
        5000 t mount\t[fs]\n5100 t unmount\t[fs]\n9000 t bpf_prog_1\t[bpf]\n";
    let mut names = KernelNames::parse(kallsyms, &[("[fs]", 0x5000..0x8000)]);
    let found = [0x103f, 0x1040, 0x10ff, 0x1100, 0x50ff, 0x5fff, 0x6000, 0x9000]
        .map(|address| shown(names.function_at(address)));
    let (first, last) = (named(0x1000, 0x1040, "first"), named(0x1050, 0x1100, "last"));
    let (mount, unmount) = (named(0x5000, 0x5100, "mount"), named(0x5100, 0x6000, "unmount"));
    assert_eq!(found, [first, None, last, None, mount, unmount, None, None]);
    assert!(KernelNames::parse(b"0 T _stext\n0 T hidden\n0 T _etext\n", &[]).text().is_err());
}

#[test]
fn jit_code_that_is_replaced_is_unknown_until_the_change_is_past() {
    let (mut map, mut file) =
        (PerfMap::default(), b"1000 20 JS:*old a.js:1\n0x2000 0x10 kept\n3000 10 unfini".to_vec());
    let mut read = |file: &Vec<u8>| {
        map.follow(file).unwrap();
        [0x1008, 0x2008, 0x3008].map(|address| {
            shown(map.function_at(address, file)).map_or("-".into(), |found| found.2)
        })
    };
    assert_eq!(read(&file), ["JS:*old a.js:1", "kept", "-"]);
    file.extend(b"shed\n1000 10 new\n");
    assert_eq!([read(&file), read(&file)], [["", "kept", "unfinished"]; 2]);
    assert_eq!(read(&file), ["new", "kept", "unfinished"]);
    assert_eq!(
        read(&b"2000 10 kept\n1000 10 new\n3000 10 unfinished\n4000 1 written anew, and longer than it was\n".into()),
        ["new", "kept", "unfinished"]
    );
}

#[test]
fn names_are_bare() {
    let cases = [
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
        ("_ZN2v88internal4Heap7CollectEiPKc.cold", "v8::internal::Heap::Collect"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_Znwm@plt", "operator new@plt"),
        ("memcpy@@GLIBC_2.14", "memcpy"),
        ("main.(*Server).handle.func1", "main.(*Server).handle.func1"),
        ("_Zbroken", "_Zbroken"),
    ];
    for (mangled, bare) in cases {
        assert_eq!(demangle(mangled.as_bytes()), bare);
    }
}
