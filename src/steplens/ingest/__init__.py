"""From a path to the captures of one run. `loading.load` calls the four stages in order.

    discover   lists the files under the path
    select     leaves out those whose first bytes show that they are not needed
    parse      turns each file into captures, through the cache
    assemble   groups the captures into runs, chooses one and numbers its ranks

`captures`, `runs` and `sniff` serve several stages. `library` lists and opens a server's runs.
"""
